// The vector types, and what each file in isa/ must supply. It sets these before including this file:
//   LANES        32-bit lanes in a register
//   DOT_ROWS     rows that share one pass over a tile of quantized weights
//   PANEL_TILES  tiles of float sums that fit in the registers
// It defines DOTS_PAIRS if it has `dot_pair` and `row_of_pair`, as isa/i8mm.c does.
// It defines WORDS_PER_RUN if the sums of `dot` would overflow within a span, as isa/avx2.c does.
#pragma once
#include "../half.h"
#include "../program.h"

enum { PARTS = TILE / LANES };  // registers in a tile
enum { WHOLE_SPAN = 16 };       // words in the longest
#ifndef WORDS_PER_RUN
#define WORDS_PER_RUN(bits) WHOLE_SPAN
#endif

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Word __attribute__((may_alias));  // four activations

#define UNROLL _Pragma("GCC unroll 16")
#define AT(pointer) (*(Floats*)(pointer))

INLINE Floats splat(float value) { return value - (Floats){0}; }
INLINE Ints splat_int(int32_t value) { return value + (Ints){0}; }

INLINE Floats fused(Floats a, Floats b, Floats c);  // a * b + c
INLINE Floats larger(Floats a, Floats b);           // NaN if b is
INLINE Ints larger_ints(Ints a, Ints b);
INLINE Floats load_halves(const void* from);
INLINE Ints load_bytes(const void* from);           // signed
INLINE void store_halves(void* to, Floats values);
INLINE void store_bytes(int8_t* to, Ints values);

// Codes of 8 bits are signed. Others are not, and their dot product starts from what takes the middle code from each.
// `front` sums the activations in bytes 0 and 1 of the span's words, and `back` those in bytes 2 and 3.
INLINE int middle_code(int bits) { return bits == 8 ? 0 : 1 << (bits - 1); }
INLINE int32_t dot_start(int32_t front, int32_t back, int bits);
INLINE Ints dot(Ints sum, Ints codes, const Word* words, int at, int bits);
INLINE Ints finish_dot(Ints earlier, Ints sum);  // ends a run of dots

INLINE Ints spread_table(const void* table);  // 16 bytes, in every 128 bits
INLINE Ints look_up(Ints table, Ints nibbles);
