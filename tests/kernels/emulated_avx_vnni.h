// Included first, this lets isa/avxvnni.c run on a processor with only AVX2. It follows Intel's VPDPBUSD.
#define AVX_VNNI_EMULATED
#include <immintrin.h>

static __attribute__((noinline, unused)) __m256i dpbusd(__m256i sums, __m256i unsigned_bytes, __m256i signed_bytes) {
  __v8si result = (__v8si)sums;
  for (int i = 0; i < 32; ++i) result[i / 4] += ((__v32qu)unsigned_bytes)[i] * ((__v32qs)signed_bytes)[i];
  return (__m256i)result;
}
#define _mm256_dpbusd_avx_epi32 dpbusd
