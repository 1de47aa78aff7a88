// x86-64 with AVX-VNNI and no AVX-512: Intel's desktop and laptop processors since Alder Lake.
// Tests on other processors include an emulation of the one new instruction first.
#include "compilers.h"
#if BUILDS_AVX_VNNI
#include <immintrin.h>
#ifndef AVX_VNNI_EMULATED
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c,avxvnni"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c,avxvnni")
#endif
#endif

enum { LANES = 8, DOT_ROWS = 4, PANEL_TILES = 4 };
#include "ymm.h"

// The instruction takes unsigned codes, so signed ones gain 128.
INLINE int32_t dot_start(int32_t front, int32_t back, int bits) { return -(1 << (bits - 1)) * (front + back); }
INLINE Ints dot(Ints sum, Ints codes, const Word* words, int at, int bits) {
  const Bits weights = (Bits)codes ^ 0x80808080u * (bits == 8);
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)weights, _mm256_set1_epi32(words[at]));
}
INLINE Ints finish_dot(Ints earlier, Ints sum) { return earlier + sum; }

#define KERNELS avxvnni_kernels
#include "../ops/all.h"
#if defined(__clang__) && !defined(AVX_VNNI_EMULATED)
#pragma clang attribute pop
#endif
#endif
