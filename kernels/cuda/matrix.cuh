// A weight matrix as the tensor cores take it.
//
// Outputs are arranged in pairs, and line 2p + side is one side of pair p. A tile is 8 pairs, whose sides are rows r
// and r + 8 of an mma, so that one lane ends up with both. A unit is 8 inputs of a line, in bits / 4 words.
// Of a tile's chunk, lane 4r + c holds unit c of each slab for each side of pair r.
#pragma once
#include "output.cuh"

struct Matrix {
  uint4* codes;   // [tile][chunk][bits / 4][lane]
  Half2* scales;  // [tile][group][pair], both sides. If `shifted`, every other "group" holds the last one's shifts
  int tiles, chunks, groups;
  int bits;         // 4, 8, or 16 for fp16
  int group_shift;  // from slab to group
  int shifted;      // 1 for INT4 with zero points: a shift is added to each signed code

  DEVICE unsigned* word_of(int line, int unit, int index) const {
    const int words = bits / 4, lane = line / 2 % 8 * 4 + unit % 4;
    const int in_lane = (unit / 4 % 2 * 2 + line % 2) * words + index;
    const size_t vector = (size_t(line / 16) * chunks + unit / 8) * words + in_lane / 4;
    return reinterpret_cast<unsigned*>(codes + vector * 32 + lane) + in_lane % 4;
  }

  DEVICE Half* scale_of(int line, int group) const {
    return reinterpret_cast<Half*>(scales + size_t(line / 16) * groups * 8) + group * 16 + line % 16;
  }
};

// Neighbours lie 16 bits apart in an INT4 word, so that one mask takes both.
DEVICE int nibble_shift(int input) { return input / 2 * 4 + input % 2 * 16; }

// A unit as four pairs of halves. Setting 0x6400 around a small integer q gives the half 1024 + q.
template <int WIDTH, bool ADDS_SHIFT> DEVICE uint4 unpack(const unsigned* words, Half2 scale, Half2 shift) {
  if constexpr (WIDTH == 16) {
    return {words[0], words[1], words[2], words[3]};
  } else {
    Half2 codes[4];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if constexpr (WIDTH == 4) {
        const unsigned word = words[0] >> 8 * i;
        const Half2 lower_zero = ADDS_SHIFT ? half2_subtract(0x64086408, shift) : 0x64086408;  // 1032
        codes[2 * i] = half2_subtract(mask_and_set<0x000f000f, 0x64006400>(word), lower_zero);
        // The upper nibble gives 1024 + 16 q, which is divided by 16, less 72.
        const Half2 upper_addend = ADDS_SHIFT ? half2_subtract(shift, 0x54805480) : 0xd480d480;
        codes[2 * i + 1] = half2_fma(mask_and_set<0x00f000f0, 0x64006400>(word), 0x2c002c00, upper_addend);
      } else {
        codes[2 * i] = half2_subtract(__byte_perm(words[i], 0x64646464, 0x4140), 0x64806480);  // 1152
        codes[2 * i + 1] = half2_subtract(__byte_perm(words[i], 0x64646464, 0x4342), 0x64806480);
      }
    }
    return {half2_multiply(codes[0], scale), half2_multiply(codes[1], scale), half2_multiply(codes[2], scale),
            half2_multiply(codes[3], scale)};
  }
}
