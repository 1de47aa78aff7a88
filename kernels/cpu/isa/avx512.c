// x86-64 with AVX-512 VNNI. Tests on other processors include an emulation of the intrinsics first.
#if defined(__x86_64__)
#ifndef AVX512_EMULATED
#include <immintrin.h>
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512vl,avx512vnni,fma"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512vl,avx512vnni,fma")
#endif
#endif

enum { LANES = 16, DOT_ROWS = 8, PANEL_TILES = 16 };
#include "../ops/vector.h"

INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Ints larger_ints(Ints a, Ints b) { return (Ints)_mm512_max_epi32((__m512i)a, (__m512i)b); }
INLINE Floats load_halves(const void* from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE Ints load_bytes(const void* from) { return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(from)); }
INLINE void store_halves(void* to, Floats values) { _mm256_storeu_si256(to, _mm512_cvtps_ph(values, 0)); }
INLINE void store_bytes(int8_t* to, Ints values) {
  _mm_storeu_si128((__m128i*)to, _mm512_cvtsepi32_epi8((__m512i)values));
}

// The instruction takes unsigned codes, so signed ones gain 128.
INLINE int32_t dot_start(int32_t front, int32_t back, int bits) { return -(1 << (bits - 1)) * (front + back); }
INLINE Ints dot(Ints sum, Ints codes, const Word* words, int at, int bits) {
  const Bits weights = (Bits)codes ^ 0x80808080u * (bits == 8);
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, _mm512_set1_epi32(words[at]));
}
INLINE Ints finish_dot(Ints earlier, Ints sum) { return earlier + sum; }

INLINE Ints spread_table(const void* table) { return (Ints)_mm512_broadcast_i32x4(_mm_loadu_si128(table)); }
INLINE Ints look_up(Ints table, Ints nibbles) { return (Ints)_mm512_shuffle_epi8((__m512i)table, (__m512i)nibbles); }

#define KERNELS avx512_kernels
#include "../ops/all.h"
#if defined(__clang__) && !defined(AVX512_EMULATED)
#pragma clang attribute pop
#endif
#endif
