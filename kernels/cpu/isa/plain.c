// Any little-endian processor: no intrinsics, only what the compiler makes of small vectors.
enum { LANES = 4, DOT_ROWS = 1, PANEL_TILES = 2 };
#include "../ops/vector.h"

#define EACH_LANE for (int lane = 0; lane < LANES; ++lane)

// Without the instruction, fmaf() is a hundred times slower. The last bits then differ from the other sets'.
INLINE Floats fused(Floats a, Floats b, Floats c) {
#if defined(__FP_FAST_FMAF) || defined(__FMA__) || defined(__ARM_FEATURE_FMA)
  EACH_LANE c[lane] = fmaf(a[lane], b[lane], c[lane]);
  return c;
#else
  return a * b + c;
#endif
}
INLINE Ints pick(Ints mask, Ints yes, Ints no) { return (yes & mask) | (no & ~mask); }
INLINE Floats larger(Floats a, Floats b) { return (Floats)pick(a > b, (Ints)a, (Ints)b); }
INLINE Ints larger_ints(Ints a, Ints b) { return pick(a > b, a, b); }
INLINE Floats load_halves(const void* from) {
  Floats values = {0};
  EACH_LANE values[lane] = half_to_float(((const uint16_t*)from)[lane]);
  return values;
}
INLINE Ints load_bytes(const void* from) {
  Ints values = {0};
  EACH_LANE values[lane] = ((const int8_t*)from)[lane];
  return values;
}
INLINE void store_halves(void* to, Floats values) { EACH_LANE((uint16_t*)to)[lane] = float_to_half(values[lane]); }
INLINE void store_bytes(int8_t* to, Ints values) { EACH_LANE to[lane] = (int8_t)values[lane]; }

typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef uint16_t ShortBits __attribute__((vector_size(4 * LANES)));
INLINE Shorts even_bytes(Ints words) { return (Shorts)((ShortBits)words << 8) >> 8; }
INLINE Shorts odd_bytes(Ints words) { return (Shorts)words >> 8; }

INLINE int32_t dot_start(int32_t front, int32_t back, int bits) { return -middle_code(bits) * (front + back); }
INLINE Ints dot(Ints sum, Ints codes, const Word* words, int at, int bits) {
  const Ints word = splat_int(words[at]);
  (void)bits;
  // Activations stop at 127, so two products fit in 16 bits even with 8-bit codes.
  const Ints pairs = (Ints)(even_bytes(codes) * even_bytes(word) + odd_bytes(codes) * odd_bytes(word));
  return sum + ((Ints)((Bits)pairs << 16) >> 16) + (pairs >> 16);
}
INLINE Ints finish_dot(Ints earlier, Ints sum) { return earlier + sum; }

typedef uint8_t Bytes __attribute__((vector_size(4 * LANES)));
INLINE Ints spread_table(const void* table) { return *(const Ints*)table; }
INLINE Ints look_up(Ints table, Ints nibbles) {
  Bytes values = {0};
  for (int i = 0; i < 4 * LANES; ++i) values[i] = ((Bytes)table)[((Bytes)nibbles)[i] & 15];
  return (Ints)values;
}

#define KERNELS plain_kernels
#include "../ops/all.h"
