// The matmul for prefill, and for trees on few SMs: a block's warps share the tokens through shared memory, and take
// the splits in turn. Grid: (blocks of tokens, blocks of outputs). Also set by the host: WARPS, STAGES.
#include "matmul.cuh"

constexpr int SCALE_LANES = 4 << SHIFTED;  // that may copy a tile's scales

// One chunk.
struct Stage {
  uint4 operand[TOKEN_TILES * 64];
  uint4 codes[WARPS][TILES][WORDS][32];
  uint4 scales[WARPS][TILES][SCALE_LANES];
};

KERNEL(matmul_staged, MatmulArguments, 32 * WARPS) {
  let_next_kernel_start();
  const int tokens = min(*args.rows - int(blockIdx.x) * TOKENS, TOKENS);
  if (tokens <= 0) return;
  const Matrix& matrix = args.matrix;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, chunks = matrix.chunks;
  Stage* stages = reinterpret_cast<Stage*>(dynamic_shared());

  auto tile_at = [&](int tile) { return size_t(min(int(blockIdx.y * WARPS + warp) * TILES + tile, matrix.tiles - 1)); };
  const uint4* codes[TILES];
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile) codes[tile] = matrix.codes + tile_at(tile) * chunks * WORDS * 32 + lane;
  const bool copies_scales = lane / SCALE_LANES < TILES && lane % SCALE_LANES < 2 * GROUP_VALUES;
  const uint4* scales = reinterpret_cast<const uint4*>(matrix.scales + tile_at(lane / SCALE_LANES) * matrix.groups * 8);
  scales += lane % SCALE_LANES;
  const uint4* operand = args.operand + blockIdx.x * TOKEN_TILES * 64 + threadIdx.x;

  // Chunks are copied in order. Pointers that run along take far fewer instructions than indices.
  auto copy_weights = [&](Stage& stage, int chunk) {
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
#pragma unroll
      for (int i = 0; i < WORDS; ++i) copy_async(&stage.codes[warp][tile][i][lane], codes[tile] + i * 32);
      codes[tile] += WORDS * 32;
    }
    if (copies_scales) copy_async(&stage.scales[warp][lane / SCALE_LANES][lane % SCALE_LANES], scales);
    scales += groups_after(matrix, chunk) * 2;
  };
  auto copy_operand = [&](Stage& stage) {
#pragma unroll
    for (int t = 0; t < TOKEN_TILES; t += WARPS / 2)
      if (t + threadIdx.x / 64 < TOKEN_TILES) copy_async(&stage.operand[t * 64 + threadIdx.x], operand + t * 64);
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
#pragma unroll
        for (int i = 0; i < WORDS; ++i) weights[tile].codes[i] = stage.codes[warp][tile][i][lane];
#pragma unroll
        for (int i = 0; i < GROUP_VALUES; ++i)
          weights[tile].scales[i] = reinterpret_cast<const Half2*>(stage.scales[warp][tile])[i * 8 + lane / 4];
      }
#pragma unroll
      for (int slab = 0; slab < 2; ++slab) {
        uint4 x[TOKEN_TILES];
#pragma unroll
        for (int t = 0; t < TOKEN_TILES; ++t) x[t] = stage.operand[(t * 2 + slab) * 32 + lane];
#pragma unroll
        for (int tile = 0; tile < TILES; ++tile) multiply_slab(sums[tile], weights[tile], slab, x);
      }
    }
#pragma unroll
    for (int i = 0; i < TILES * TOKEN_TILES * 4; ++i)
      totals[i / 4 / TOKEN_TILES][i / 4 % TOKEN_TILES][i % 4] += sums[i / 4 / TOKEN_TILES][i / 4 % TOKEN_TILES][i % 4];
  }
  __syncthreads();  // the stages' memory is used again
  finish_block(args, totals, WARPS, 1, tokens);
}
