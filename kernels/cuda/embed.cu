// Looks each row's token up in a packed matrix, which a tied LM head shares. blockIdx.x is the row.
#include "block.cuh"
#include "step.cuh"
#include "weights.cuh"

struct EmbedArguments {
  const Step* step;
  Matrix table;
  Output output;
};

// A thread decodes what one lane of a matmul would, and keeps one side.
KERNEL(embed, EmbedArguments, 256) {
  if (!follow_with_row(&args.step->rows)) return;
  const Matrix& table = args.table;
  const int line = args.step->row(blockIdx.x).token;
  auto own = [&](float2 sides) { return line % 2 ? sides.y : sides.x; };
  const float factor = own(row_factors(table, line / 2));
  for (int share = threadIdx.x; share < 4 * table.chunks; share += blockDim.x) {
    Weights weights;
    weights.load<false>(chunk_of(table, line / 16, share / 4).share_of(line / 2 % 8 * 4 + share % 4));
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const uint4 values = weights.values(table, step);
      const float2 front = widen_both(line % 2 ? values.y : values.x);
      const float2 back = widen_both(line % 2 ? values.w : values.z);
      const float scale = GROUPS ? factor * own(weights.group_item(step * GROUPS / STEPS, 0)) : 1;
      const float offset = OFFSET_KIND == OFFSETS ? own(weights.group_item(step * GROUPS / STEPS, 1)) : 0;
      int input = share / 4 * CHUNK + step * 16 + share % 4 * 4;
      const float four[4] = {front.x, front.y, back.x, back.y};
      for (const float value : four) args.output.put(blockIdx.x, input++, fmaf(value, scale, offset));
    }
  }
}
