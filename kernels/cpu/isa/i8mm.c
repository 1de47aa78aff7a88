// aarch64 with the 8-bit matrix extension: Jetson Thor, DGX Spark, and Graviton 3 onwards. Orin lacks it.
#include "compilers.h"
#if BUILDS_I8MM
#ifndef __clang__
#pragma GCC target("arch=armv8.2-a+dotprod+i8mm")
#endif
#include <arm_neon.h>
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("dotprod,i8mm"))), apply_to = function)
#endif

enum { LANES = 4, DOT_ROWS = 8, PANEL_TILES = 4 };
#define DOTS_PAIRS
#include "neon.h"

// Words `at` and `at + 1` of two rows, side by side.
INLINE Ints pair_of_rows(const Word* upper, const Word* lower, int at) {
  const int64x2_t a = (int64x2_t)vld1q_s32(upper + at / 4 * 4), b = (int64x2_t)vld1q_s32(lower + at / 4 * 4);
  return (Ints)(at % 4 ? vzip2q_s64(a, b) : vzip1q_s64(a, b));
}
// The sums are both rows' for a register's first two features, and then for its other two.
// As intrinsics, GCC 12 copies and spills these sums until nothing is gained.
INLINE void dot_pair(Ints sums[2], Ints first, Ints second, Ints rows) {
  __asm__ volatile("smmla %0.4s, %1.16b, %2.16b" : "+w"(sums[0]) : "w"(rows), "w"(vzip1q_s32(first, second)));
  __asm__ volatile("smmla %0.4s, %1.16b, %2.16b" : "+w"(sums[1]) : "w"(rows), "w"(vzip2q_s32(first, second)));
}
INLINE Ints row_of_pair(const Ints sums[2], int row) {
  const int64x2_t front = (int64x2_t)sums[0], back = (int64x2_t)sums[1];
  return (Ints)(row ? vzip2q_s64(front, back) : vzip1q_s64(front, back));
}

#define KERNELS i8mm_kernels
#include "../ops/all.h"
#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
