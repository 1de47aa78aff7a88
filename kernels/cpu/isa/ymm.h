// What AVX2 and AVX-VNNI share: everything but the integer dot product.
#pragma once
#include "../ops/vector.h"

INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Ints larger_ints(Ints a, Ints b) { return (Ints)_mm256_max_epi32((__m256i)a, (__m256i)b); }
INLINE Floats load_halves(const void* from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE Ints load_bytes(const void* from) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)); }
INLINE void store_halves(void* to, Floats values) { _mm_storeu_si128(to, _mm256_cvtps_ph(values, 0)); }
INLINE void store_bytes(int8_t* to, Ints values) {
  const __m256i all = (__m256i)values;
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
  _mm_storel_epi64((__m128i*)to, _mm_packs_epi16(shorts, shorts));
}

INLINE Ints spread_table(const void* table) { return (Ints)_mm256_broadcastsi128_si256(_mm_loadu_si128(table)); }
INLINE Ints look_up(Ints table, Ints nibbles) { return (Ints)_mm256_shuffle_epi8((__m256i)table, (__m256i)nibbles); }
