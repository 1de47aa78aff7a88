// Rounding heads to a quantized cache, and reading any cache as halves. Each head of each row is rounded by itself,
// so what is stored depends on no other token.
#pragma once
#include "block.cuh"
#include "cache.cuh"
#include "matrix.cuh"

constexpr int MOST_STRIPS = 8;

// A Hadamard transform in shared memory, by a block of one warp. It spreads a key's few large dimensions over all,
// which makes rounding finer. Queries get it too, so their products stay the same.
DEVICE void mix_dimensions(float* x, int size) {
  for (int half = 1; half < (size & -size); half *= 2) {
    __syncthreads();
    for (int pair = threadIdx.x; pair < size / 2; pair += 32) {
      const int i = pair / half * 2 * half + pair % half;
      const float a = x[i], b = x[i + half];
      x[i] = (a + b) * 0.70710678f, x[i + half] = (a - b) * 0.70710678f;
    }
  }
  __syncthreads();
}

// The value of largest magnitude gets the lowest code. A value that is not finite makes the scale NaN.
DEVICE void put_codes(const Heads& heads, int row, int cached_head, const float* x) {
  const int size = heads.strips * STRIP, limit = 1 << heads.bits - 1, in_word = 32 / heads.bits;
  float highest = 0, lowest = 0, poison = 0;
  __syncthreads();
  for (int i = threadIdx.x; i < size; i += 32)
    highest = fmaxf(highest, x[i]), lowest = fmaxf(lowest, -x[i]), poison += 0 * x[i];
  highest = block_max(highest), lowest = block_max(lowest);
  const Half scale = narrow((highest > lowest ? -highest : lowest) / limit + block_sum(poison), 0);
  const float inverse = scale & 0x7fff ? 1 / widen(scale) : 0;

  const Row& own = heads.step->row(row);
  const int strip = heads.first_strip + cached_head * heads.strips;
  if (threadIdx.x == 0) *scale_at(own.cache, heads.bits, heads.all_strips, strip, own.slot) = scale;
  for (int first = threadIdx.x * in_word; first < size; first += 32 * in_word) {
    unsigned word = 0;
    for (int i = 0; i < in_word; ++i) {
      const unsigned code = fminf(fmaxf(rintf(x[first + i] * inverse) + limit, 0), 2 * limit - 1);
      word |= code << (heads.bits == 4 ? nibble_shift(i) : 8 * i);
    }
    uint4* to = cache_at(own.cache, heads.bits, heads.all_strips, strip + first / STRIP, own.slot);
    reinterpret_cast<unsigned*>(to)[first % STRIP / in_word] = word;
  }
}

// One slot of one head. Without an address it reads as zeros.
template <int WIDTH> struct CachedHead {
  const uint4* first_strip;
  Half2 scale;

  template <class T> DEVICE T read(int strip, int index) const {
    return first_strip ? reinterpret_cast<const T*>(first_strip + strip * strip_stride(WIDTH))[index] : T{};
  }

  DEVICE uint4 widened(unsigned first, unsigned second) const {
    const unsigned words[2] = {first, second};
    return unpack<WIDTH, false>(words, scale, 0);
  }

  // The strip's dimensions from 8 * index on.
  DEVICE uint4 eight(int strip, int index) const {
    if constexpr (WIDTH == 16) {
      return read<uint4>(strip, index);
    } else if constexpr (WIDTH == 8) {
      const uint2 words = read<uint2>(strip, index);
      return widened(words.x, words.y);
    } else {
      return widened(read<unsigned>(strip, index), 0);
    }
  }

  // From 4 * index on.
  DEVICE uint2 four(int strip, int index) const {
    if constexpr (WIDTH == 16) {
      return read<uint2>(strip, index);
    } else {
      const unsigned word = read<unsigned>(strip, index * WIDTH / 8) >> (WIDTH == 4 ? index % 2 * 8 : 0);
      const uint4 halves = widened(word, 0);
      return {halves.x, halves.y};
    }
  }
};
