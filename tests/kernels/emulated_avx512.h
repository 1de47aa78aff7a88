// Included first, this lets isa/avx512.c run on a processor with only AVX2.
#define AVX512_EMULATED
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// Debian 12's SIMDe lacks these two.
typedef union { simde__m512 whole; __m256 halves[2]; } SplitFloats;
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#define _mm512_cvtph_ps(h) \
  (SplitFloats){.halves = {_mm256_cvtph_ps(_mm256_castsi256_si128(h)), \
                           _mm256_cvtph_ps(_mm256_extracti128_si256(h, 1))}}.whole
#define _mm512_cvtps_ph(f, mode) \
  _mm256_set_m128i(_mm256_cvtps_ph((SplitFloats){f}.halves[1], mode), _mm256_cvtps_ph((SplitFloats){f}.halves[0], mode))
