// Split-K matmul, for a few tokens on many SMs: each split has warps of its own, which read straight into registers.
// Grid: (blocks of tokens, blocks of outputs). Also set by the host: MOST_WARPS, which limits a thread's registers.
#include "matmul.cuh"

// Chunks that a warp has in flight: up to 3 KB of each tile, or less where the sums leave too few registers.
constexpr int RING_WORDS = ((TOKEN_TILES > 2 ? 28 : 40) - 2 * TOKEN_TILES * EXPERTS) / TILES;
constexpr int CHUNK_WORDS = BITS + SCALE_WORDS + FACTOR_WORDS;
constexpr int DEPTH =
    BITS < 8 && 4 * CHUNK_WORDS <= RING_WORDS ? 4 : BITS < 16 && 2 * CHUNK_WORDS <= RING_WORDS ? 2 : 1;

// Whether any of the block's tokens asks for one of the warp's tiles.
DEVICE bool is_asked_for(const MatmulArguments& args, int first_tile, int tokens) {
  const int lane = threadIdx.x % 32;
  bool asks = false;
  for (int tile = first_tile; tile < min(first_tile + TILES, args.matrix.tiles); ++tile)
    asks |= lane < tokens && asks_for(args, blockIdx.x * TOKENS + lane, tile);
  return __ballot_sync(ALL_LANES, asks);
}

KERNEL(matmul_split, MatmulArguments, 32 * MOST_WARPS) {
  let_next_kernel_start();
  const Matrix& matrix = args.matrix;
  // The shuffle tells the compiler that a warp's lanes branch together.
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  const int lane = threadIdx.x % 32, across = blockDim.x / 32 / args.splits;
  if (EXPERTS) {  // the router says which weights to read
    wait_for_previous_kernel();
    if (!own_tokens(args)) return;
  }
  const int first_tile = tiles_before(args) + (output_block() * across + warp % across) * TILES;
  const int begin = warp / across * chunks_in_split(args);
  int end = min(begin + chunks_in_split(args), matrix.chunks);
  if (!EXPERTS && args.epilogue == RESCORE) {
    wait_for_previous_kernel();
    if (!is_asked_for(args, first_tile, own_tokens(args))) end = begin;
  }

  Chunk next[TILES];
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile) next[tile] = chunk_of(matrix, first_tile + tile, begin).share_of(lane);
  Weights ring[DEPTH][TILES];
  auto fetch = [&](int first, int d) {
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      if (first + d < end) ring[d][tile].load<true>(next[tile].later(first, d));
      if (d == DEPTH - 1) next[tile] = next[tile].later(first, DEPTH);
    }
  };
#pragma unroll
  for (int d = 0; d < DEPTH; ++d) fetch(begin, d);

  const int tokens = own_tokens(args);
  if (tokens <= 0) return;
  wait_for_previous_kernel();

  // Rows beyond the step's are harmless. Where they can be most of the traffic, their lanes read the first row again.
  const int place = TOKEN_TILES == 1 && lane / 4 >= tokens ? lane % 4 : lane;
  const uint4* operand =
      args.operand + begin * OPERAND_CHUNK + (EXPERTS ? lane % 4 : blockIdx.x * TOKEN_TILES * 64 + place);
  const Places places = EXPERTS ? Places::of_members(args) : Places::in_order();
  Sums sums[TILES] = {};
#pragma unroll 1
  for (int first = begin; first < end; first += DEPTH, operand += DEPTH * OPERAND_CHUNK) {
#pragma unroll
    for (int d = 0; d < DEPTH; ++d) {
      if (first + d >= end) break;
      // Tokens fetched ahead would share a scoreboard with the weights, and each chunk would wait for the last load.
      multiply_chunk(sums, matrix, ring[d], operand + d * OPERAND_CHUNK, places, tokens);
      fetch(first + DEPTH, d);
    }
  }
  finish_block(args, sums, across, args.splits, tokens);
  if (!EXPERTS && TOKEN_TILES == 1 && args.norm.weight && arrives_last(args.norm.arrivals, gridDim.y))
    args.norm.run(args.output.floats, tokens);
}
