// One tile of a matrix times all rows. The tile comes from memory once, and what follows it is fetched meanwhile.
#pragma once
#include "panel.h"

enum { AHEAD = 2048 };  // bytes, in each plane and in the scales

typedef struct {
  const char *scales, *codes;
  const char* inputs;
  float* out;
  size_t input_stride, out_stride;  // bytes, floats
  int spans, spans_per_scale_log2;
  size_t plane_bytes;
} Pass;

// Integer sums are exact, and each span's is added to the output in order: bits do not depend on `rows`.
INLINE void multiply_pass(const Pass* pass, const int rows, const int bits, const int span, const int shifted) {
  const char *inputs = pass->inputs, *codes = pass->codes;
  const size_t stride = pass->input_stride, plane = pass->plane_bytes;
  Floats totals[DOT_ROWS][PARTS];
  UNROLL for (int r = 0; r < rows; ++r)
    UNROLL for (int p = 0; p < PARTS; ++p) totals[r][p] = (Floats){0};
  for (int s = 0; s < pass->spans; ++s, inputs += span + sizeof(SpanEnd)) {
    Ints sums[DOT_ROWS][PARTS];
    UNROLL for (int r = 0; r < rows; ++r) {
      const int32_t offset = ((const SpanEnd*)(inputs + r * stride + span))->offset;
      UNROLL for (int p = 0; p < PARTS; ++p) sums[r][p] = bits == 4 ? splat_int(offset) : start8(offset);
    }
    UNROLL for (int word = 0; word < span / 4; ++word) {
      const int line = word * bits / 8;
      const Bits* stored = (const Bits*)(codes + line % PLANES * plane + line / PLANES * LINE);
      if (word * bits % 8 == 0) __builtin_prefetch((const char*)stored + AHEAD, 0, 2);
      Ints weights[PARTS];
      UNROLL for (int p = 0; p < PARTS; ++p)
        weights[p] = bits == 8 ? (Ints)stored[p] : (Ints)(stored[p] >> word % 2 * 4 & 0x0f0f0f0f);
      UNROLL for (int r = 0; r < rows; ++r) {
        const Word* words = (const Word*)(inputs + r * stride);
        UNROLL for (int p = 0; p < PARTS; ++p)
          sums[r][p] = bits == 4 ? dot4(sums[r][p], weights[p], words, word)
                                 : dot8(sums[r][p], weights[p], words, word);
      }
    }
    codes += span * bits / 32 * LINE / PLANES;
    const char* scales = pass->scales + (s >> pass->spans_per_scale_log2) * (TILE * 2 << shifted);
    __builtin_prefetch(scales + AHEAD, 0, 2);
    UNROLL for (int p = 0; p < PARTS; ++p) {
      const Floats scale = load_items(scales, p, 16);
      UNROLL for (int r = 0; r < rows; ++r) {
        const SpanEnd* end = (const SpanEnd*)(inputs + r * stride + span);
        Floats sum = __builtin_convertvector(bits == 4 ? finish4(sums[r][p]) : sums[r][p], Floats);
        // An offset is -8 times its span's sum. All these are whole numbers, and so exact.
        if (shifted) sum -= load_items(scales + TILE * 2, p, 16) * (0.125f * finish4(splat_int(end->offset))[0]);
        totals[r][p] = fused(sum, scale * end->scale, totals[r][p]);
      }
    }
  }
  UNROLL for (int r = 0; r < rows; ++r)
    UNROLL for (int p = 0; p < PARTS; ++p) AT(pass->out + r * pass->out_stride + p * LANES) = totals[r][p];
}

static void run_pass(const Pass* pass, int rows, int bits, int span, int shifted) {
  UNROLL for (int count = 1; count <= DOT_ROWS; ++count) {  // one copy of the loops for each count
    if (count != rows) continue;
    if (shifted && span == 32) multiply_pass(pass, count, 4, 32, 1);
    else if (shifted) multiply_pass(pass, count, 4, 64, 1);
    else if (bits == 4 && span == 32) multiply_pass(pass, count, 4, 32, 0);
    else if (bits == 4) multiply_pass(pass, count, 4, 64, 0);
    else if (span == 32) multiply_pass(pass, count, 8, 32, 0);
    else multiply_pass(pass, count, 8, 64, 0);
  }
}

static void quantized_tile(const Op* op, int tile, float* out, int rows) {
  const Matrix* matrix = &op->matrix;
  Pass pass = {
      .scales = tile_scales(matrix, tile), .codes = tile_line(matrix, tile, 0), .plane_bytes = plane_bytes(matrix),
      .inputs = op->a.data, .out = out,
      .input_stride = op->a.stride, .out_stride = op->out.stride / 4,
      .spans = matrix->inputs / op->piece, .spans_per_scale_log2 = __builtin_ctz(matrix->group / op->piece),
  };
  for (int left = (rows + DOT_ROWS - 1) / DOT_ROWS; left; --left) {
    const int count = (rows + left - 1) / left;
    run_pass(&pass, count, matrix->bits, op->piece, matrix->shifted);
    rows -= count;
    pass.inputs += count * pass.input_stride;
    pass.out += count * pass.out_stride;
  }
}

static void linear(const Op* op, int tile, int rows) {
  const Matrix* matrix = &op->matrix;
  float* out = row_of(op->out, 0) + tile * TILE;
  if (matrix->bits <= 8) {
    quantized_tile(op, tile, out, rows);
    return;
  }
  const Panel panel = {
      .a = row_of(op->a, 0), .b = matrix->data + tile * tile_bytes(matrix), .out = out,
      .a_stride = op->a.stride / 4, .out_stride = op->out.stride / 4,
      .b_stride = TILE * matrix->bits / 8, .ahead = 4096, .depth = matrix->inputs, .tiles = 1,
      .bits = matrix->bits, .starts_at_zero = 1,
  };
  multiply_panel(&panel, rows);
}
