// A sequence's keys and values, in fp16: [slot / 64][strip][slot % 64][32].
// A strip is 32 dimensions of one head of one layer. A head is zero up to whole strips.
#pragma once
#include "output.cuh"
#include "step.cuh"

constexpr int CACHE_BLOCK = 64;
constexpr int STRIP = 32;
constexpr int SLOT_STRIDE = STRIP / 8, STRIP_STRIDE = CACHE_BLOCK * SLOT_STRIDE;  // in uint4

DEVICE uint4* cache_at(uint4* cache, int all_strips, int strip, int slot) {
  return cache + (size_t(slot / CACHE_BLOCK) * all_strips + strip) * STRIP_STRIDE + slot % CACHE_BLOCK * SLOT_STRIDE;
}

// One layer's heads, numbered through queries, keys and values.
struct Heads {
  const Step* step;
  Half2* queries;  // [row][head][whole strips]
  const float *query_angles, *key_angles;  // [row][cosines, sines], or null
  int query_heads, key_heads, size, strips;
  int first_strip, all_strips;  // the layer's values follow its keys

  // For queries and keys a pair is the dimensions that rotate together. They are stored side by side, which changes
  // no dot product. For values it is two neighbours.
  DEVICE void put(int row, int head, int pair, float2 x) const {
    const float* angles = head < query_heads ? query_angles : head < query_heads + key_heads ? key_angles : nullptr;
    if (angles) x = rotate(x, angles[row * size + pair], angles[row * size + size / 2 + pair]);
    if (head < query_heads) {
      queries[(row * query_heads + head) * strips * (STRIP / 2) + pair] = narrow(x.x, x.y);
    } else {
      const int strip = first_strip + (head - query_heads) * strips + pair / (STRIP / 2);
      uint4* to = cache_at(step->row(row).cache, all_strips, strip, step->row(row).slot);
      reinterpret_cast<Half2*>(to)[pair % (STRIP / 2)] = narrow(x.x, x.y);
    }
  }
};
