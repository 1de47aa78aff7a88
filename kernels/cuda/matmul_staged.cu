// The matmul for prefill, and for trees on few SMs: a block's warps share the tokens through shared memory, and take
// the splits in turn. Grid: (blocks of tokens, blocks of outputs). Also set by the host: WARPS, STAGES.
#include "matmul.cuh"

// A tile's chunk, in uint4.
constexpr int CODE_VECTORS = 8 * BITS, SCALE_VECTORS = 2 * SCALE_WORDS, FACTOR_VECTORS = 2 * FACTOR_WORDS;

// One chunk.
struct Stage {
  uint4 operand[TOKEN_TILES * 64];
  uint4 weights[WARPS][TILES][CODE_VECTORS + SCALE_VECTORS + FACTOR_VECTORS];
};

KERNEL(matmul_staged, MatmulArguments, 32 * WARPS) {
  let_next_kernel_start();
  if (EXPERTS) wait_for_previous_kernel();  // the router says which weights to read
  const int tokens = own_tokens(args);
  if (tokens <= 0) return;
  const Matrix& matrix = args.matrix;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, chunks = matrix.chunks;
  Stage* stages = reinterpret_cast<Stage*>(dynamic_shared());

  const int first_tile = tiles_before(args) + (output_block() * WARPS + warp) * TILES;
  const uint4* codes[TILES];
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile)
    codes[tile] = reinterpret_cast<const uint4*>(chunk_of(matrix, first_tile + tile, 0).codes) + lane;
  Chunk scaled = chunk_of(matrix, first_tile + lane / 8, 0);  // 8 lanes copy a tile's scales and factors
  scaled.scales += lane % 8 * 4, scaled.factors += lane % 8 * 4;
  const uint4* operand = args.operand + (EXPERTS ? lane % 4 : blockIdx.x * TOKEN_TILES * 64 + threadIdx.x);
  int places[TOKEN_TILES];  // of what this thread copies
#pragma unroll
  for (int t = 0; t < TOKEN_TILES; t += WARPS / 2)
    places[t] = EXPERTS ? member_place(args, min((t + warp / 2) * 8 + lane / 4, TOKENS - 1), warp % 2) : t * 64;

  // Chunks are copied in order. Pointers that run along take far fewer instructions than indices.
  auto copy_weights = [&](Stage& stage, int chunk) {
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
#pragma unroll
      for (int i = 0; i < CODE_VECTORS; i += 32)
        if (i + lane < CODE_VECTORS) copy_async(&stage.weights[warp][tile][i + lane], codes[tile] + i);
      codes[tile] += CODE_VECTORS;
    }
    auto copy = [&](const unsigned* from, int start, int count) {
      if (lane / 8 < TILES && lane % 8 < count)
        copy_async(&stage.weights[warp][lane / 8][start + lane % 8], reinterpret_cast<const uint4*>(from));
    };
    copy(scaled.scales, CODE_VECTORS, SCALE_VECTORS);
    copy(scaled.factors, CODE_VECTORS + SCALE_VECTORS, FACTOR_VECTORS);
    scaled = scaled.later(chunk, 1);
  };
  auto copy_operand = [&](Stage& stage) {
#pragma unroll
    for (int t = 0; t < TOKEN_TILES; t += WARPS / 2)
      if (t + threadIdx.x / 64 < (EXPERTS ? (tokens + 7) / 8 : TOKEN_TILES))
        copy_async(&stage.operand[t * 64 + threadIdx.x], operand + places[t]);
    operand += OPERAND_CHUNK;
  };

  for (int chunk = 0; chunk < min(STAGES - 1, chunks); ++chunk) copy_weights(stages[chunk], chunk);
  wait_for_previous_kernel();
  for (int chunk = 0; chunk < STAGES - 1; ++chunk) {
    if (chunk < chunks) copy_operand(stages[chunk]);
    commit_copies();
  }

  Sums totals[TILES] = {};
  for (int chunk = 0; chunk < chunks;) {
    Sums sums[TILES] = {};
    for (const int end = min(chunk + chunks_in_split(args), chunks); chunk < end; ++chunk) {
      wait_for_copies<STAGES - 2>();
      __syncthreads();  // this chunk has arrived, and the stage of the one before is free
      if (const int ahead = chunk + STAGES - 1; ahead < chunks) {
        copy_weights(stages[unsigned(ahead) % STAGES], ahead);
        copy_operand(stages[unsigned(ahead) % STAGES]);
      }
      commit_copies();

      const Stage& stage = stages[unsigned(chunk) % STAGES];
      Weights weights[TILES];
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
        const unsigned* words = &stage.weights[warp][tile][0].x;
        const Chunk copied = {words, words + 4 * CODE_VECTORS, words + 4 * (CODE_VECTORS + SCALE_VECTORS)};
        weights[tile].load<false>(copied.share_of(lane));
      }
      multiply_chunk(sums, matrix, weights, stage.operand + lane, Places::in_order(), tokens);
    }
#pragma unroll
    for (int i = 0; i < TILES * TOKEN_TILES * 4; ++i)
      totals[i / 4 / TOKEN_TILES][i / 4 % TOKEN_TILES][i % 4] += sums[i / 4 / TOKEN_TILES][i / 4 % TOKEN_TILES][i % 4];
  }
  __syncthreads();  // the stages' memory is used again
  finish_block(args, totals, WARPS, 1, tokens);
}
