// Sums and exponentials whose bits are the same at every vector width.
#pragma once
#include "vector.h"

INLINE int min(int a, int b) { return a < b ? a : b; }
INLINE int max(int a, int b) { return a > b ? a : b; }
INLINE int round_up(int count, int unit) { return (count + unit - 1) / unit * unit; }

// Long sums keep TILE running totals, whatever the register width, and end here.
INLINE float total_of(const Floats sums[PARTS]) {
  float lanes[TILE];
  memcpy(lanes, sums, sizeof lanes);
  UNROLL for (int half = TILE / 2; half; half /= 2)
    UNROLL for (int i = 0; i < half; ++i) lanes[i] += lanes[i + half];
  return lanes[0];
}

// `count` is a multiple of TILE.
INLINE float largest_of(const float* values, int count) {
  Floats best = splat(-INFINITY);
  for (int i = 0; i < count; i += LANES) best = larger(best, AT(values + i));
  float largest = best[0];
  UNROLL for (int lane = 1; lane < LANES; ++lane) largest = best[lane] > largest ? best[lane] : largest;
  return largest;
}

// Adding this rounds a float to an integer, which is then in the low bits.
#define ROUNDER 0x1.8p23f

// e^x for x <= 0, within 3e-7 relative. It is exactly 0 below -60, which keeps subnormals out of later sums.
INLINE Floats exponential(Floats x) {
  const Floats bounded = larger(splat(-60.0f), x);
  const Floats shifted = fused(bounded, splat(1.44269504f), splat(ROUNDER)), doublings = shifted - ROUNDER;
  // ln 2 in two parts, the first short enough for an exact product.
  const Floats rest = fused(doublings, splat(2.12194440e-4f), fused(doublings, splat(-0.693359375f), bounded));
  static const float series[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  Floats sum = splat(1.0f / 720);
  UNROLL for (int i = 0; i < 6; ++i) sum = fused(sum, rest, splat(series[i]));
  const Floats power = (Floats)(((Bits)shifted + 127) << 23);
  return (Floats)((Ints)(sum * power) & ~(x < -60.0f));
}

// x * sigmoid(z)
INLINE Floats gated(Floats x, Floats z) {
  const Floats small = exponential((Floats)((Bits)z | 0x80000000u));  // e^-|z|
  const Ints negative = z < 0.0f;
  return x * (Floats)(((Ints)small & negative) | ((Ints)splat(1.0f) & ~negative)) / (1.0f + small);
}

// cap * tanh(x / cap)
INLINE Floats softcap(Floats x, float cap) {
  const Floats small = exponential((Floats)((Bits)(x * (2 / cap)) | 0x80000000u));
  return (Floats)((Bits)(cap * (1.0f - small) / (1.0f + small)) | ((Bits)x & 0x80000000u));
}

// The sum of e^(value - largest), with the terms stored in `terms` unless that is null.
INLINE float sum_exponentials(const float* values, int count, float largest, float* terms) {
  Floats sums[PARTS] = {0};
  for (int i = 0; i < count; i += TILE)
    UNROLL for (int p = 0; p < PARTS; ++p) {
      const Floats term = exponential(AT(values + i + p * LANES) - largest);
      sums[p] += term;
      if (terms) AT(terms + i + p * LANES) = term;
    }
  return total_of(sums);
}
