// Included first, this lets isa/avx512.c run on a processor with only AVX2.
#define AVX512_EMULATED
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// Debian 12's SIMDe lacks these three.
typedef union { simde__m512 whole; __m256 halves[2]; } SplitFloats;
typedef union { simde__m512i whole; __m256i halves[2]; } SplitInts;
#undef _mm512_cvtepi8_epi32
#define _mm512_cvtepi8_epi32(b) \
  (SplitInts){.halves = {_mm256_cvtepi8_epi32(b), _mm256_cvtepi8_epi32(_mm_srli_si128(b, 8))}}.whole
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#define _mm512_cvtph_ps(h) \
  (SplitFloats){.halves = {_mm256_cvtph_ps(_mm256_castsi256_si128(h)), \
                           _mm256_cvtph_ps(_mm256_extracti128_si256(h, 1))}}.whole
#define _mm512_cvtps_ph(f, mode) \
  _mm256_set_m128i(_mm256_cvtps_ph((SplitFloats){f}.halves[1], mode), _mm256_cvtps_ph((SplitFloats){f}.halves[0], mode))
