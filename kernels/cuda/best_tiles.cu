// Chooses the tiles that the second stage of an LM head scores. Grid: (rows, slices of the vocabulary).
#include "block.cuh"
#include "order.cuh"

constexpr int SLICE_TILES = 256;  // a block's threads, each of which also counts one value of a key's byte

struct BestTilesArguments {
  const int* rows;
  const float* logits;
  const unsigned* asked;  // [row][a bit for each tile], as `chosen` is
  unsigned* chosen;
  unsigned* keys;  // [row][tile]: its best logit, as an integer of the same order
  int* arrivals;
  int vocabulary, count;
};

// The key that has this rank, counted from 1 for the largest. It is found a byte at a time.
DEVICE unsigned ranked_key(const unsigned* keys, int tiles, int rank) {
  __shared__ int counts[SLICE_TILES], found_byte, rank_left;
  unsigned found = 0;
  for (int shift = 24; shift >= 0; shift -= 8) {
    counts[threadIdx.x] = 0;
    __syncthreads();
#pragma unroll 4
    for (int tile = threadIdx.x; tile < tiles; tile += SLICE_TILES) {
      const unsigned key = __ldcg(keys + tile) >> shift;
      if (key >> 8 == found) atomicAdd(&counts[key & 255], 1);
    }
    __syncthreads();
    int above = 0;
    if (counts[threadIdx.x])
      for (int byte = threadIdx.x + 1; byte < SLICE_TILES; ++byte) above += counts[byte];
    if (above < rank && rank <= above + counts[threadIdx.x]) found_byte = threadIdx.x, rank_left = rank - above;
    __syncthreads();
    found = found << 8 | found_byte, rank = rank_left;
  }
  return found;
}

// Sets the bits of the asked tiles, and of all whose best logit is among the `count` best.
KERNEL(best_tiles, BestTilesArguments, SLICE_TILES) {
  if (!follow_with_row(args.rows)) return;
  const int row = blockIdx.x, tiles = (args.vocabulary + 15) / 16, words = (tiles + 31) / 32;
  unsigned* keys = args.keys + row * tiles;
  if (const int tile = blockIdx.y * SLICE_TILES + threadIdx.x; tile < tiles) {
    const float* logits = args.logits + size_t(row) * args.vocabulary;
    float best = logits[tile * 16];
#pragma unroll
    for (int i = 1; i < 16; ++i) best = fmaxf(best, logits[min(tile * 16 + i, args.vocabulary - 1)]);
    keys[tile] = key_of(best, 0) >> 32;
  }
  if (!arrives_last(args.arrivals + row, gridDim.y)) return;
  const unsigned least = tiles > args.count ? ranked_key(keys, tiles, args.count) : 0;
  for (int tile = threadIdx.x; tile < 32 * words; tile += SLICE_TILES) {
    const unsigned best = __ballot_sync(ALL_LANES, tile < tiles && __ldcg(keys + tile) >= least);
    if (tile % 32 == 0) args.chosen[row * words + tile / 32] = best | args.asked[row * words + tile / 32];
  }
}
