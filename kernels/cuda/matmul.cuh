// What both forms of matmul share. Weights are the mma's 16 rows and tokens its 8 columns: 1 to 8 tokens cost the same.
//
// Split-K: the inputs are cut into `splits` runs of chunks. Each is summed in order from zero, and then they are added
// in order. So an output's bits depend on `splits`, and not on the form, the tiling or the other tokens.
//
// The tensor cores multiply by the codes' own values, in spans that lie within one group and one chunk. Each span's sum
// is then scaled in fp32, which takes fewer instructions than scaling each weight, and rounds none.
//
// With EXPERTS, a block's tokens are a task's members, and its outputs lie within that task's expert. The grid is then
// (blocks of outputs, tasks), so that the blocks with work start first.
//
// Set by the host: the format, as in weights.cuh; TILES of outputs and TOKEN_TILES of 8 tokens for each warp; EXPERTS.
#pragma once
#include "kv_cache.cuh"
#include "tasks.cuh"
#include "trailing_norm.cuh"
#include "weights.cuh"

constexpr int TOKENS = TOKEN_TILES * 8;
constexpr int OPERAND_CHUNK = OPERAND_ROWS * CHUNK / 8;  // in uint4

enum Epilogue { STORE, GATE, PLACE_HEADS, RESCORE };

struct MatmulArguments {
  Matrix matrix;
  const uint4* operand;
  const int* rows;
  const float2* bias;   // by pair, or null
  const float* addend;  // shaped like the output: null or what STORE adds, or the earlier logits for RESCORE
  const unsigned* asked;  // for RESCORE: [row][a bit for each tile]
  Output output;
  Heads heads;
  TrailingNorm norm;  // for STORE, with at most 8 rows
  int splits, epilogue, gates_with_gelu;
  float addend_factor;
  const Task* tasks;
  int expert_tiles;
  int slot_slabs;               // from one slot's inputs to the next in the operand, or 0 if they share them
  float gate_alpha, gate_limit;  // with a limit, an expert's GATE is a clamped SwiGLU
};

using Sums = float[TOKEN_TILES][4];

DEVICE const Task& own_task(const MatmulArguments& args) { return args.tasks[blockIdx.y]; }
DEVICE int output_block() { return EXPERTS ? blockIdx.x : blockIdx.y; }
DEVICE int tiles_before(const MatmulArguments& args) { return EXPERTS ? own_task(args).expert * args.expert_tiles : 0; }
DEVICE int own_tokens(const MatmulArguments& args) {
  return min(EXPERTS ? own_task(args).count : *args.rows - int(blockIdx.x) * TOKENS, TOKENS);
}

// Where a slab of a member's first chunk lies in the operand. Tokens beyond the task's read its last.
DEVICE int member_place(const MatmulArguments& args, int token, int slab) {
  const unsigned member = own_task(args).members[min(token, own_task(args).count - 1)], row = member / MOST_CHOSEN;
  slab += member % MOST_CHOSEN * args.slot_slabs;
  return slab / 2 * OPERAND_CHUNK + row / 8 * 64 + slab % 2 * 32 + row % 8 * 4;
}

// From a lane's operand pointer to the two slabs of each of its tokens.
struct Places {
  int slabs[TOKEN_TILES][2];

  static DEVICE Places in_order() {
    Places places;
#pragma unroll
    for (int i = 0; i < 2 * TOKEN_TILES; ++i) places.slabs[i / 2][i % 2] = 32 * i;
    return places;
  }

  static DEVICE Places of_members(const MatmulArguments& args) {
    Places places;
#pragma unroll
    for (int i = 0; i < 2 * TOKEN_TILES; ++i)
      places.slabs[i / 2][i % 2] = member_place(args, i / 2 * 8 + threadIdx.x % 32 / 4, i % 2);
    return places;
  }
};

// In whole groups.
DEVICE int chunks_in_split(const MatmulArguments& args) {
  return (args.matrix.chunks / CHUNKS_IN_GROUP + args.splits - 1) / args.splits * CHUNKS_IN_GROUP;
}

DEVICE bool asks_for(const MatmulArguments& args, int row, int tile) {
  return args.asked[row * ((args.matrix.tiles + 31) / 32) + tile / 32] >> tile % 32 & 1;
}

DEVICE void add_scaled(float (&sums)[4], const float (&terms)[4], float2 sides) {
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] = fmaf(terms[i], i < 2 ? sides.x : sides.y, sums[i]);
}

DEVICE void multiply_chunk(Sums (&sums)[TILES], const Matrix& matrix, const Weights (&weights)[TILES],
                           const uint4* operand, const Places& places, int tokens) {
  uint4 values[TILES][STEPS];
#pragma unroll
  for (int i = 0; i < TILES * STEPS; ++i) values[i / STEPS][i % STEPS] = weights[i / STEPS].values(matrix, i % STEPS);
#pragma unroll
  for (int t = 0; t < TOKEN_TILES; ++t) {
    if (t == 4 && tokens <= 32) break;  // which also keeps the assembler from holding every span at once
    if (EXPERTS && t && tokens <= 8 * t) break;
    const uint4 front = operand[places.slabs[t][0]], back = operand[places.slabs[t][1]];
    const uint2 x[STEPS] = {{front.x, front.y}, {front.z, front.w}, {back.x, back.y}, {back.z, back.w}};
    float spans[TILES][4] = {}, inputs[4] = {};  // the inputs' own sums are what an offset multiplies
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      constexpr Half2 ONES = 0x3c003c00;
      if (OFFSET_KIND == OFFSETS) mma(inputs, {ONES, ONES, ONES, ONES}, x[step].x, x[step].y);
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile)
        mma(GROUPS ? spans[tile] : sums[tile][t], values[tile][step], x[step].x, x[step].y);
      const int group = step * GROUPS / STEPS;
      if (group == (step + 1) * GROUPS / STEPS) continue;
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
        add_scaled(sums[tile][t], spans[tile], weights[tile].group_item(group, 0));
        if (OFFSET_KIND == OFFSETS) add_scaled(sums[tile][t], inputs, weights[tile].group_item(group, 1));
        for (float& sum : spans[tile]) sum = 0;
      }
      for (float& sum : inputs) sum = 0;
    }
  }
}

DEVICE void finish_pair(const MatmulArguments& args, int token, int pair, float2 sum) {
  const int stored = tiles_before(args) * 8 + pair;
  const float2 factors = row_factors(args.matrix, stored);
  sum = {sum.x * factors.x, sum.y * factors.y};
  if (args.bias) sum = {sum.x + args.bias[stored].x, sum.y + args.bias[stored].y};
  const int row = EXPERTS ? own_task(args).members[token] / MOST_CHOSEN : blockIdx.x * TOKENS + token;
  if (EXPERTS) pair += own_task(args).members[token] % MOST_CHOSEN * args.expert_tiles * 8;
  if (EXPERTS && args.gate_limit) {
    args.output.put(row, pair, clamped_swiglu(sum.x, sum.y, args.gate_alpha, args.gate_limit));
  } else if (args.epilogue == GATE) {
    args.output.put(row, pair, (args.gates_with_gelu ? gelu(sum.x) : silu(sum.x)) * sum.y);
  } else if (!EXPERTS && args.epilogue == PLACE_HEADS) {
    const Heads& heads = args.heads;
    const int head = pair / (heads.size / 2), own = pair % (heads.size / 2);
    if (head < heads.query_heads + 2 * heads.key_heads) heads.put(row, head, own, heads.turned(row, head, own, sum));
  } else {
    const bool keeps_addend = args.epilogue == RESCORE && !asks_for(args, row, pair / 8);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int column = 2 * pair + side, width = args.output.width;
      const float addend = args.addend && column < width ? args.addend[row * width + column] : 0;
      args.output.put(row, column, keeps_addend ? addend : args.addend_factor * addend + (side ? sum.y : sum.x));
    }
  }
}

// Passes the block's sums through shared memory, as [layer][token][pair], to add the layers and to write in runs.
// `across` warps lie side by side in each layer.
DEVICE void finish_block(const MatmulArguments& args, const Sums (&sums)[TILES], int across, int layers, int tokens) {
  float2* shared = reinterpret_cast<float2*>(dynamic_shared());
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int pairs = across * TILES * 8, stride = pairs + 2;  // against bank conflicts
  float2* own = shared + (warp / across * TOKENS + lane % 4 * 2) * stride + warp % across * TILES * 8 + lane / 4;
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile) {
#pragma unroll
    for (int t = 0; t < TOKEN_TILES; ++t) {
      own[t * 8 * stride + tile * 8] = {sums[tile][t][0], sums[tile][t][2]};
      own[(t * 8 + 1) * stride + tile * 8] = {sums[tile][t][1], sums[tile][t][3]};
    }
  }
  __syncthreads();
  const int column = threadIdx.x % pairs, pair = output_block() * pairs + column;
  if (pair >= (EXPERTS ? args.expert_tiles : args.matrix.tiles) * 8) return;
  for (int token = threadIdx.x / pairs; token < tokens; token += blockDim.x / pairs) {
    float2 total = {0, 0};
    for (int layer = 0; layer < layers; ++layer) {
      const float2 sum = shared[(layer * TOKENS + token) * stride + column];
      total = {total.x + sum.x, total.y + sum.y};
    }
    finish_pair(args, token, pair, total);
  }
}
