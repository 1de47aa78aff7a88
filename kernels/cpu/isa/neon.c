// aarch64 with the dot product extension: Cortex-A55 and A75 onwards, and every Jetson since Orin.
#if defined(__aarch64__)
#ifndef __clang__
#pragma GCC target("arch=armv8.2-a+dotprod")
#elif !defined(__ARM_FEATURE_DOTPROD)
#define __ARM_FEATURE_DOTPROD 1  // before version 16, clang hides the intrinsics without it
#endif
#include <arm_neon.h>
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("dotprod"))), apply_to = function)
#endif

enum { LANES = 4, DOT_ROWS = 4, PANEL_TILES = 4 };
#include "neon.h"

#define KERNELS neon_kernels
#include "../ops/all.h"
#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
