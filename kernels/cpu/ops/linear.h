// One tile of a matrix times all rows. The tile comes from memory once, and what follows it is fetched meanwhile.
#pragma once
#include "integer_pass.h"

enum { MOST_GROUP = 128 };
enum { DECODED_GROUPS = 16 };  // few, since nothing is fetched while they are decoded

static void integer_tile(const Op* op, int tile, Tensor x, Tensor y, int rows, int streams) {
  const Matrix* m = &op->matrix;
  const int group_log2 = __builtin_ctz(m->group), decodes = m->offsets || m->scales != SCALES_FP16;
  const int span = op->piece, groups = m->inputs >> group_log2, passes = (rows + DOT_ROWS - 1) / DOT_ROWS;
  const int group_bytes = scale_sides(m) * scale_item_bytes(m->scales) * TILE;
  const RunPass run_pass = pass_for(m, span, decodes);
  _Alignas(LINE) GroupScales scales[DECODED_GROUPS];
  if (streams)
    for (size_t at = 0; at < factor_bytes(m); at += LINE) __builtin_prefetch(tile_factors(m, tile + 2) + at, 0, 2);
  for (int group = 0, count; group < groups; group += count) {
    const int input = group * m->group;
    count = decodes ? min(DECODED_GROUPS, groups - group) : groups;
    if (decodes) decode_scales(m, tile, group, count, scales);
    Pass pass = {
        .matrix = m, .scales = decodes ? scales : NULL, .lines = lines_from(m, tile, input),
        .inputs = x.data + (input >> __builtin_ctz(span)) * (span + sizeof(SpanEnd)),
        .out = (float*)y.data, .input_stride = x.stride, .out_stride = y.stride / 4,
        .units = count * m->group / UNIT, .continues = group, .ahead = streams * AHEAD,
        .stored_scales = tile_scales(m, tile) + group * group_bytes,
        .scale_step = group_bytes * max(span, UNIT) >> group_log2,
    };
    for (int left = passes, rest = rows; left; --left) {
      const int share = pass.rows = (rest + left - 1) / left;
      run_pass(&pass);
      rest -= share, pass.inputs += share * pass.input_stride, pass.out += share * pass.out_stride;
    }
  }
}

// A tile's weights for the inputs of one group, as [input][TILE].
static void dequantize_group(const Matrix* m, int tile, int group, float* to) {
  GroupScales scales = {0};
  decode_scales(m, tile, group, 1, &scales);
  const Lines lines = lines_from(m, tile, group * m->group);
  for (int word = group * m->group % UNIT / 4, end = word + m->group / 4; word < end; ++word) {
    __builtin_prefetch(line_at(&lines, word * m->bits / 8) + AHEAD, 0, 2);
    for (int p = 0; p < PARTS; ++p) {
      Bits codes = codes_of(&lines, p, word, m->bits);
      if (m->codes == TABLE_CODES) codes = (Bits)look_up(spread_table(m->table), (Ints)codes);
      const int middle = m->codes == TABLE_CODES ? 0 : middle_code(m->bits);
      UNROLL for (int i = 0; i < 4; ++i) {
        Floats values = __builtin_convertvector(((Ints)(codes << (24 - 8 * i)) >> 24) - middle, Floats);
        if (m->codes == FP8_CODES) values = fp8_values(codes >> 8 * i);
        AT(to + i * TILE + p * LANES) = fused(values, AT(scales.scale + p * LANES), AT(scales.offset + p * LANES));
      }
    }
    to += 4 * TILE;
  }
}

static void float_tile(const Matrix* m, int tile, Tensor x, Tensor y, int rows) {
  Panel panel = {
      .a = (float*)x.data, .b = m->data + tile * tile_bytes(m), .out = (float*)y.data,
      .a_stride = x.stride / 4, .out_stride = y.stride / 4, .b_stride = TILE * m->bits / 8, .ahead = 4096,
      .depth = m->inputs, .tiles = 1, .bits = m->bits, .starts_at_zero = 1,
  };
  if (!m->group) return multiply_panel(&panel, rows);
  _Alignas(LINE) float weights[MOST_GROUP * TILE];
  panel.b = (const char*)weights, panel.b_stride = LINE, panel.ahead = 0, panel.depth = m->group, panel.bits = 32;
  for (int group = 0; group < m->inputs / m->group; ++group, panel.a += m->group, panel.starts_at_zero = 0) {
    dequantize_group(m, tile, group, weights);
    multiply_panel(&panel, rows);
  }
}

// `y` starts at the tile's own outputs. `streams` says that the next tiles will be wanted too.
INLINE void multiply_tile(const Op* op, int tile, Tensor x, Tensor y, int rows, int streams) {
  if (op->piece) integer_tile(op, tile, x, y, rows, streams);
  else float_tile(&op->matrix, tile, x, y, rows);
}

static void linear(const Op* op, int tile, int first_row, int rows, int streams) {
  const Tensor x = {(char*)row_of(op->a, first_row), op->a.stride};
  const Tensor y = {(char*)(row_of(op->out, first_row) + tile * TILE), op->out.stride};
  multiply_tile(op, tile, x, y, rows, streams);
}

INLINE int asks_for(const Op* op, int row, int tile) {
  return ((const uint32_t*)row_of(op->more[0], row))[tile / 32] >> tile % 32 & 1;
}

// Copies earlier logits. Where a row asks for the tile, they count `factor` times, and the product is added.
static void rescore(const Op* op, int tile, int rows) {
  for (int first = 0, end; first < rows; first = end) {
    const int asks = asks_for(op, first, tile);
    for (end = first + 1; end < rows && asks_for(op, end, tile) == asks;) ++end;
    if (asks) linear(op, tile, first, end - first, asks_for(op, first, min(tile + 1, tile_count(&op->matrix) - 1)));
    for (int row = first; row < end; ++row)
      UNROLL for (int i = tile * TILE; i < (tile + 1) * TILE; i += LANES) {
        if (asks) AT(row_of(op->out, row) + i) += op->factor * AT(row_of(op->b, row) + i);
        else AT(row_of(op->out, row) + i) = AT(row_of(op->b, row) + i);
      }
  }
}
