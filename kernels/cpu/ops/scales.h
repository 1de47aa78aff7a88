// Decodes a tile's scales and offsets to floats, so that the matmul's loops need not know how they are stored.
#pragma once
#include "panel.h"

enum { AHEAD = 2048 };  // bytes, in each plane and in the scales

typedef struct { float scale[TILE], offset[TILE]; } GroupScales;

// The FP8 code in each lane's low byte. Read as a normal number, a subnormal one gives half its value and 2^-7 more.
INLINE Floats fp8_values(Bits codes) {
  const Floats as_normal = (Floats)(((codes & 0x7f) << 20) + (120 << 23));
  return (Floats)((Bits)larger(-as_normal, 0x1p-6f - 2.0f * as_normal) ^ (~codes & 0x80) << 24);
}

// `factors` are what multiplies them, if they are not floats.
INLINE Floats load_scales(const char* items, const char* factors, int part, const int kind) {
  if (kind == SCALES_FP16 || kind == SCALES_FP32) return load_items(items, part, kind == SCALES_FP16 ? 16 : 32);
  if (kind == SCALES_INT8) return load_items(items, part, 8) * load_items(factors, part, 16);
  const Bits codes = (Bits)load_bytes(items + part * LANES);
  if (kind == SCALES_FP8) return fp8_values(codes) * load_items(factors, part, 32);
  return (Floats)((codes & 0xff) << 23) * load_items(factors, part, 32);
}

// Kernels take the middle code from every code, so an offset gains what that takes away.
INLINE void decode_as(const Matrix* m, int tile, int first, int count, GroupScales* to, const int kind) {
  const int sides = scale_sides(m), item = scale_item_bytes(kind) * TILE, factor = factor_item_bytes(kind) * TILE;
  const int groups_log2 = kind == SCALES_INT8 ? __builtin_ctz(SUPER_BLOCK / m->group) : 31;
  const char *items = tile_scales(m, tile) + first * sides * item, *all_factors = tile_factors(m, tile);
  const float middle = 1 << (m->bits - 1);
  for (int group = first; group < first + count; ++group, ++to, items += sides * item) {
    const char* factors = all_factors + (group >> groups_log2) * sides * factor;
    UNROLL for (int p = 0; p < PARTS; ++p) {
      const Floats scale = AT(to->scale + p * LANES) = load_scales(items, factors, p, kind);
      if (!m->offsets) continue;
      const Floats second = load_scales(items + item, factors + factor, p, kind);
      if (m->offsets == SHIFTS) AT(to->offset + p * LANES) = second * scale;
      else AT(to->offset + p * LANES) = fused(scale, splat(middle), second);
    }
  }
}

static void decode_scales(const Matrix* m, int tile, int first, int count, GroupScales* to) {
  UNROLL for (int kind = SCALES_FP16; kind <= SCALES_E8M0; ++kind)  // one copy of the loop for each
    if (kind == m->scales) decode_as(m, tile, first, count, to, kind);
}
