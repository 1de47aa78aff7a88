// fp16 conversions for code that cannot assume the instructions. Both round as the hardware does.
#pragma once
#include <math.h>
#include <string.h>

#include "program.h"

INLINE float half_to_float(uint16_t half) {
  const uint32_t magnitude = half & 0x7fff;
  const uint32_t bits = magnitude << 13 | (magnitude >= 0x7c00 ? 0x7f800000 : 0);
  float value;
  memcpy(&value, &bits, 4);
  value *= 0x1p112f;  // moves the exponent's bias, and normalises subnormals
  return half & 0x8000 ? -value : value;
}

INLINE uint16_t float_to_half(float value) {
  const uint16_t sign = signbit(value) ? 0x8000 : 0;
  const float magnitude = fabsf(value);
  if (isnan(value)) return 0x7e00;
  if (magnitude >= 65520.0f) return sign | 0x7c00;
  if (magnitude < 0x1p-14f) return sign | (uint16_t)lrintf(magnitude * 0x1p24f);
  uint32_t bits;
  memcpy(&bits, &magnitude, 4);
  return sign | (uint16_t)((bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13);
}
