// Loads a matrix's chunks, and decodes their codes to halves and their scales to floats. Nothing is rounded.
// Set by the host: BITS; GROUP, or 0 for fp16; CODE_KIND, SCALE_KIND and OFFSET_KIND, as in operations.h; and IS_FP4,
// whose table is not needed.
#pragma once
#include "matrix.cuh"
#include "operations.h"

constexpr int STEPS = 4;
constexpr int GROUPS = GROUP ? (CHUNK + GROUP - 1) / (GROUP + !GROUP) : 0;  // that a chunk touches
constexpr int CHUNKS_IN_GROUP = GROUP > CHUNK ? GROUP / CHUNK : 1;
constexpr int CHUNKS_IN_SUPER_BLOCK = SUPER_BLOCK / CHUNK;
constexpr int ITEMS = OFFSET_KIND == NO_OFFSETS ? 1 : 2;
constexpr int SCALE_WORDS = GROUPS * ITEMS * (SCALE_KIND == SCALES_FP32 ? 4 : SCALE_KIND == SCALES_FP16 ? 2 : 1) / 2;
constexpr int FACTOR_WORDS = SCALE_KIND == SCALES_INT8 ? ITEMS : 0;
constexpr int FIRST_RUN = run_length(BITS, 0), LAST_RUN = run_length(BITS, BITS - 1);

// Where a tile's chunk lies, or one lane's share of it. Such pointers take far fewer instructions than indices.
struct Chunk {
  const unsigned *codes, *scales, *factors;
  const unsigned* last_codes;  // of a lane, if their run is shorter

  DEVICE Chunk share_of(int lane) const {
    return {codes + lane * FIRST_RUN, scales + lane / 4 * SCALE_WORDS, factors + lane / 4 * FACTOR_WORDS,
            codes + (BITS - LAST_RUN) * 32 + lane * LAST_RUN};
  }

  // The one that lies `more` after this, which has the number `own`.
  DEVICE Chunk later(unsigned own, unsigned more) const {
    return {codes + size_t(more) * BITS * 32,
            scales + size_t((own % CHUNKS_IN_GROUP + more) / CHUNKS_IN_GROUP) * SCALE_WORDS * 8,
            factors + size_t((own % CHUNKS_IN_SUPER_BLOCK + more) / CHUNKS_IN_SUPER_BLOCK) * FACTOR_WORDS * 8,
            last_codes + size_t(more) * BITS * 32};
  }
};

// Tiles beyond the matrix read its last.
DEVICE Chunk chunk_of(const Matrix& matrix, int tile, int chunk) {
  const Chunk first = {matrix.codes, matrix.scales, matrix.factors, matrix.codes};
  return first.later(0, min(tile, matrix.tiles - 1) * matrix.chunks + chunk);
}

template <bool ONCE, class Run> DEVICE Run load_run(const unsigned* words) {
  const Run* from = reinterpret_cast<const Run*>(words);
  return ONCE ? load_once(from) : *from;
}

template <bool ONCE, int COUNT> DEVICE void load_words(unsigned* into, const unsigned* from) {
  if constexpr (COUNT == 4) {
    const uint4 run = load_run<ONCE, uint4>(from);
    into[0] = run.x, into[1] = run.y, into[2] = run.z, into[3] = run.w;
  } else if constexpr (COUNT == 2) {
    const uint2 run = load_run<ONCE, uint2>(from);
    into[0] = run.x, into[1] = run.y;
  } else if constexpr (COUNT == 1) {
    into[0] = load_run<ONCE, unsigned>(from);
  }
}

// The FP8 codes in the high bytes of two halves, over 256.
DEVICE Half2 fp8_halves(unsigned codes) { return mask_and_set(codes >> 1, 0x3f803f80, codes & 0x80008000); }

// The FP4 codes in the high nibbles of two halves, over 2^14.
DEVICE Half2 fp4_halves(unsigned codes) { return mask_and_set(codes >> 3, 0x0e000e00, codes & 0x80008000); }

// Four codes of 4 bits, as their values plus 128, a byte each.
DEVICE unsigned look_up(const unsigned (&table)[TABLE_WORDS], unsigned codes, int half) {
  const unsigned places = (codes & 0x77777777) >> 16 * half;
  const unsigned front = permute_bytes(table[0], table[1], places);
  const unsigned back = permute_bytes(table[2], table[3], places);
  return permute_bytes(front, back, mask_and_set(codes >> 1, 0x44444444, 0x32103210) >> 16 * half);
}

// One lane's share of a tile's chunk. Its methods take constants, and so become a few instructions.
struct Weights {
  unsigned codes[BITS], scales[4], factors[2];

  template <bool ONCE> DEVICE void load(const Chunk& share) {
#pragma unroll
    for (int word = 0; word + FIRST_RUN <= BITS; word += FIRST_RUN)
      load_words<ONCE, FIRST_RUN>(codes + word, share.codes + word * 32);
    load_words<ONCE, LAST_RUN % FIRST_RUN>(codes + BITS - LAST_RUN, share.last_codes);
    load_words<false, SCALE_WORDS>(scales, share.scales);
    load_words<false, FACTOR_WORDS>(factors, share.factors);
  }

  // The values of a step's codes, as an mma takes them.
  DEVICE uint4 values(const Matrix& matrix, int step) const {
    auto of = [&](int side, int later) { return two_values(matrix, side, step, (side * STEPS + step) * 2 + later); };
    return {of(0, 0), of(1, 0), of(0, 1), of(1, 1)};
  }

  // Both sides' scales (item 0) or offsets (1). `row_factors` has yet to multiply them.
  DEVICE float2 group_item(int group, int item) const {
    const int index = group * ITEMS + item, byte = index % 2 * 2;
    if constexpr (SCALE_KIND == SCALES_FP16) {
      return widen_both(scales[index]);
    } else if constexpr (SCALE_KIND == SCALES_FP32) {
      return {__uint_as_float(scales[2 * index]), __uint_as_float(scales[2 * index + 1])};
    } else if constexpr (SCALE_KIND == SCALES_FP8) {
      return widen_both(fp8_halves(permute_bytes(scales[index / 2], 0, 0x1404 + 0x1010 * byte)));
    } else if constexpr (SCALE_KIND == SCALES_E8M0) {
      auto power = [&](int at) { return __uint_as_float((scales[index / 2] >> 8 * at & 255) << 23); };
      return {power(byte), power(byte + 1)};
    } else {  // Converting an integer is slow. With 0x47 above it, a byte b gives the float 32768 + b
      auto times = [&](int at, float factor) {
        const unsigned biased = permute_bytes(scales[index / 2] ^ 0x80808080, 0x47000000, 0x7404 + 16 * at);
        return fmaf(__uint_as_float(biased), factor, -32896 * factor);
      };
      const float2 both = widen_both(factors[item]);
      return {times(byte, both.x), times(byte + 1, both.y)};
    }
  }

 private:
  // Of the lane's codes 2 * index and the next.
  DEVICE Half2 two_values(const Matrix& matrix, int side, int step, int index) const {
    if constexpr (BITS == 16) {
      return codes[index];
    } else if constexpr (CODE_KIND == FP8_CODES) {
      return fp8_halves(permute_bytes(codes[index / 2], 0, index % 2 ? 0x3424 : 0x1404));
    } else if constexpr (IS_FP4) {
      return fp4_halves(codes[index / 4] << 12 - index % 4 * 4);
    } else if constexpr (BITS == 8 || CODE_KIND == TABLE_CODES) {
      const unsigned bytes = BITS == 8 ? codes[index / 2] : look_up(matrix.table, codes[index / 4], step % 2);
      return half2_subtract(permute_bytes(bytes, 0x64646464, index % 2 ? 0x4342 : 0x4140), 0x64806480);  // 1152
    } else {
      return two_interleaved(side, step, index * BITS);
    }
  }

  // A code q that lies `place` bits up a mantissa, under the exponent of 2^(10 - place), gives that power plus q.
  DEVICE Half2 two_interleaved(int side, int step, int start) const {
    constexpr unsigned BOTH = 0x10001;
    const int spilled = spilled_bits(BITS, start), shift = start % 16 + BITS <= 10 ? 0 : 8 % BITS ? 6 : 8;
    const int place = start % 16 - shift - spilled;
    const unsigned power = BOTH * (25 - place << 10), low = BOTH * ((1 << spilled) - 1 << place);
    unsigned sum = mask_and_set(codes[start / 16] >> shift, BOTH * ((1 << BITS) - 1 << place) - low, power);
    if (spilled) sum = mask_and_set(codes[start / 16 + 1] << place, low, sum);
    Half2 zero = power | (OFFSET_KIND == OFFSETS ? 0 : BOTH << BITS - 1 + place);
    if constexpr (OFFSET_KIND == SHIFTS)
      zero = half2_subtract(zero, permute_bytes(scales[step * GROUPS / STEPS * ITEMS + 1], 0, side ? 0x3232 : 0x1010));
    return half2_subtract(sum, zero);
  }
};

// What multiplies all the weights of a pair's two lines.
DEVICE float2 row_factors(const Matrix& matrix, int pair) {
  // Undoes fp8_halves and fp4_halves. The factors of FP4 are for a table of doubled values.
  constexpr float GAIN = (CODE_KIND == FP8_CODES || SCALE_KIND == SCALES_FP8 ? 256 : 1) * (IS_FP4 ? 32768 : 1);
  constexpr bool HAS_FACTORS = SCALE_KIND == SCALES_FP8 || SCALE_KIND == SCALES_E8M0;
  const float2 factors = HAS_FACTORS ? reinterpret_cast<const float2*>(matrix.factors)[pair] : float2{1, 1};
  return {GAIN * factors.x, GAIN * factors.y};
}
