// One warp's running softmax for 16 queries, advanced by 16 positions at a time.
// Set by the host: STRIPS in a head, and the cache's BITS.
#pragma once
#include "block.cuh"
#include "cache_codes.cuh"

constexpr int TILE = 16;
// The sums of a head above 128 do not fit in registers, so two blocks compute its scores and each takes half of them.
constexpr int SECTIONS = STRIPS > 4 ? 2 : 1, OWN_STRIPS = STRIPS / SECTIONS;
#define NEVER __uint_as_float(0xff800000)  // minus infinity

// A lane's two queries are the tile's rows lane / 4 and lane / 4 + 8.
struct Query {
  const uint4* vector;  // this lane's part, or null beyond the step's rows
  int first, last;      // the positions that it sees
};

// Where a tile's keys lie, for queries that all see the same ones.
struct KeySource {
  const Heads& heads;
  const Row& row;
  int start;

  // Zeros beyond the row's own position, where memory may hold anything.
  DEVICE CachedHead<BITS> at(int head, int key) const {
    if (start + key > row.position) return {};
    const int slot = heads.step->slot_seen_by(row, start + key), strip = heads.first_strip + head * STRIPS;
    const Half scale = BITS < 16 ? *scale_at(row.cache, BITS, heads.all_strips, strip, slot) : 0;
    return {cache_at(row.cache, BITS, heads.all_strips, strip, slot), scale * 0x10001u};
  }
};

struct RunningSoftmax {
  float peak[2] = {NEVER, NEVER}, total[2] = {};
  float sums[OWN_STRIPS][4][4] = {};  // [strip][n][2 side + e] is dimension 4 (2 (lane % 4) + e) + n of the strip

  // Only the queries in `members`, a bit for each, change. Column 8 h + 2 c + e of the scores is key 8 h + 4 e + c,
  // so that the lanes of a warp read neighbouring values.
  DEVICE void add_tile(const Query (&queries)[2], unsigned members, const KeySource& source, int sinks, float scale,
                       float cap) {
    const int head = blockIdx.y / SECTIONS, r = threadIdx.x % 32 / 4, c = threadIdx.x % 4;
    CachedHead<BITS> keys[2], value_rows[4];  // all looked up first, or each lookup would wait for the loads before it
#pragma unroll
    for (int h = 0; h < 2; ++h) keys[h] = source.at(head, 8 * h + r % 2 * 4 + r / 2);
#pragma unroll
    for (int i = 0; i < 4; ++i) value_rows[i] = source.at(source.heads.key_heads + head, 4 * i + c);
    uint2 values[OWN_STRIPS][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int strip = 0; strip < OWN_STRIPS; ++strip)
        values[strip][i] = value_rows[i].four(blockIdx.y % SECTIONS * OWN_STRIPS + strip, r);
    }

    float scores[2][4] = {};
#pragma unroll OWN_STRIPS
    for (int strip = 0; strip < STRIPS; ++strip) {
      const uint4 upper = queries[0].vector ? queries[0].vector[strip * 4] : uint4{};
      const uint4 lower = queries[1].vector ? queries[1].vector[strip * 4] : uint4{};
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const uint4 key = keys[h].eight(strip, c);
        mma(scores[h], {upper.x, lower.x, upper.y, lower.y}, key.x, key.y);
        mma(scores[h], {upper.z, lower.z, upper.w, lower.w}, key.z, key.w);
      }
    }

    bool is_member[2];
    float fade[2];
    Half2 weights[2][2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      is_member[side] = members >> (8 * side + r) & 1;
      float x[4], highest = peak[side];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int position = source.start + 4 * i + c;
        const bool is_seen = (queries[side].first <= position || position < sinks) && position <= queries[side].last;
        const float score = scores[i / 2][2 * side + i % 2] * scale;
        x[i] = !is_seen ? NEVER : cap ? softcap(score, cap) : score;
        highest = fmaxf(highest, x[i]);
      }
      highest = fmaxf(highest, __shfl_xor_sync(ALL_LANES, highest, 1));
      highest = fmaxf(highest, __shfl_xor_sync(ALL_LANES, highest, 2));
#pragma unroll
      for (int i = 0; i < 4; ++i) x[i] = exp2f(x[i] - highest);
      weights[side][0] = narrow(x[0], x[1]), weights[side][1] = narrow(x[2], x[3]);
      fade[side] = exp2f(peak[side] - highest);
      if (is_member[side]) peak[side] = highest, total[side] = fmaf(total[side], fade[side], x[0] + x[1] + x[2] + x[3]);
    }

    const uint4 fragment = {weights[0][0], weights[1][0], weights[0][1], weights[1][1]};
#pragma unroll
    for (int strip = 0; strip < OWN_STRIPS; ++strip) {
      const uint2(&v)[4] = values[strip];
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        auto column = [&](uint2 a, uint2 b) {
          return __byte_perm(n < 2 ? a.x : a.y, n < 2 ? b.x : b.y, n % 2 ? 0x7632 : 0x5410);
        };
        float product[4] = {};
        mma(product, fragment, column(v[0], v[1]), column(v[2], v[3]));
#pragma unroll
        for (int i = 0; i < 4; ++i)
          if (is_member[i / 2]) sums[strip][n][i] = fmaf(sums[strip][n][i], fade[i / 2], product[i]);
      }
    }
  }
};
