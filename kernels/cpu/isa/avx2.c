// x86-64 with AVX2, FMA and F16C.
#if defined(__x86_64__)
#include <immintrin.h>
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

enum { LANES = 8, DOT_ROWS = 4, PANEL_TILES = 4 };
// Each word adds up to 2 * 31 * 127 to a half with 5 bits, and 2 * 63 * 127 with 6.
#define WORDS_PER_RUN(bits) ((bits) <= 4 ? WHOLE_SPAN : (bits) == 5 ? 4 : (bits) == 6 ? 2 : 1)
#include "ymm.h"

// Sums are two 16-bit halves. Up to 4 bits they last a span: they may wrap on the way, but end within 32 * 8 * 127.
typedef uint16_t Halves __attribute__((vector_size(32)));
INLINE int32_t dot_start(int32_t front, int32_t back, int bits) {
  const int32_t middle = middle_code(bits);
  if (bits > 4) return -middle * (front + back);
  return (int32_t)((uint16_t)(-middle * front) | (uint32_t)(-middle * back) << 16);
}
INLINE Ints dot(Ints sum, Ints codes, const Word* words, int at, int bits) {
  const __m256i weights = (__m256i)codes, word = _mm256_set1_epi32(words[at]);
  // A signed code's sign moves to the activation: unsigned codes up to 255 would saturate the pair sums.
  const __m256i pairs = bits == 8 ? _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(word, weights))
                                  : _mm256_maddubs_epi16(weights, word);
  Halves next = (Halves)sum + (Halves)pairs;
  __asm__("" : "+x"(next));  // or the compiler reorders the sums and spills them
  return (Ints)next;
}
INLINE Ints finish_dot(Ints earlier, Ints sum) {
  Ints next = earlier + (Ints)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1));
  __asm__("" : "+x"(next));
  return next;
}

#define KERNELS avx2_kernels
#include "../ops/all.h"
#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
