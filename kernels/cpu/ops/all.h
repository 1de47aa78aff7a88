// Defines KERNELS from the primitives of the file in isa/ that includes this.
#include "attention.h"
#include "convolution.h"
#include "experts.h"
#include "linear.h"
#include "rowwise.h"
#include "scan.h"

static int count_parts(const Op* op, const Step* step) {
  switch (op->kind) {
    case OP_LINEAR: case OP_RESCORE: return rows_for(op, step) ? tile_count(&op->matrix) : 0;
    case OP_WRITE_KEYS: return op->keys.heads;
    case OP_WRITE_VALUES: return op->values.heads;
    case OP_CONVOLUTION: return step->segment_count * convolution_parts(op);
    case OP_DELTA_NET: case OP_MAMBA2: return step->segment_count * op->state.heads;
    case OP_GROUP_SLOTS: return 1;
    case OP_EXPERT_LINEAR: return count_expert_parts(op);
    default: return count_attention_parts(op, step);
  }
}

static void run_part(const Op* op, const Step* step, int part, float* scratch) {
  switch (op->kind) {
    case OP_LINEAR: linear(op, part, 0, rows_for(op, step), 1); break;
    case OP_RESCORE: rescore(op, part, rows_for(op, step)); break;
    case OP_WRITE_KEYS: write_head(op, &op->keys, step, part); break;
    case OP_WRITE_VALUES: write_head(op, &op->values, step, part); break;
    case OP_CONVOLUTION: convolution(op, step, part); break;
    case OP_DELTA_NET: case OP_MAMBA2: scan(op, step, part, scratch); break;
    case OP_GROUP_SLOTS: group_slots(op, step->row_count); break;
    case OP_EXPERT_LINEAR: expert_linear(op, part, scratch); break;
    default: attention(op, step, part, scratch);
  }
}

// Reads PLANES streams, to measure bandwidth. Prefetching helps some processors and hinders others.
static uint32_t read_memory(const char* start, size_t bytes, size_t spacing, int prefetch) {
  Bits seen[PARTS] = {0};
  for (size_t at = 0; at < bytes; at += LINE)
    UNROLL for (int stream = 0; stream < PLANES; ++stream) {
      const char* line = start + stream * spacing + at;
      if (prefetch) __builtin_prefetch(line + 2048, 0, 2);
      UNROLL for (int p = 0; p < PARTS; ++p) seen[p] ^= ((const Bits*)line)[p];
    }
  uint32_t all = 0;
  for (int lane = 0; lane < TILE; ++lane) all ^= seen[lane / LANES][lane % LANES];
  return all;
}

const Kernels KERNELS = {run_row, count_parts, run_part, read_memory};
