// One tile of a matrix times all rows. The tile comes from memory once, and what follows it is fetched meanwhile.
#pragma once
#include "scales.h"

enum { STREAMING_ROWS = 4, MOST_GROUP = 128 };
enum { DECODED_GROUPS = 16 };  // few, since nothing is fetched while they are decoded

// The next line of a tile in each plane, in the order in which they come.
typedef struct { const char* next[PLANES]; } Lines;

INLINE Lines lines_from(const Matrix* m, int tile, int input) {
  Lines lines;
  UNROLL for (int i = 0; i < PLANES; ++i) lines.next[i] = tile_line(m, tile, input / UNIT * m->bits + i);
  return lines;
}
INLINE const char* line_at(const Lines* lines, int line) { return lines->next[line % PLANES] + line / PLANES * LINE; }
INLINE Lines lines_after(Lines lines, const int count) {
  Lines later;
  UNROLL for (int i = 0; i < PLANES; ++i) later.next[i] = line_at(&lines, count + i);
  return later;
}

// Some of a tile's groups, for some rows.
typedef struct {
  const Matrix* matrix;
  const GroupScales* scales;  // or null for fp16 scales without offsets, which are read where they lie
  const char *inputs, *stored_scales;
  float* out;
  Lines lines;
  size_t input_stride, out_stride;  // bytes, floats
  int units, continues, ahead, scale_step;
} Pass;

// The codes of inputs 4 * word to 4 * word + 3, a byte each.
INLINE Bits codes_of(const Lines* lines, int part, const int word, const int bits) {
  const int line = word * bits / 8, shift = word * bits % 8, low = min(bits, 8 - shift);
  const Bits codes = ((const Bits*)line_at(lines, line))[part] >> shift & 0x01010101u * ((1 << low) - 1);
  if (low == bits) return codes;
  return codes | (((const Bits*)line_at(lines, line + 1))[part] << low & 0x01010101u * ((1 << bits) - (1 << low)));
}

INLINE const SpanEnd* end_of(const char* codes, int span) { return (const SpanEnd*)(codes + span); }

// Integer sums are exact, and each span's is added to the output in order: bits do not depend on `rows`.
INLINE void multiply_pass(const Pass* pass, const int rows, const int bits, const int has_table, const int span) {
  const Matrix matrix = *pass->matrix;
  const char *inputs = pass->inputs, *later_scales = pass->stored_scales + pass->ahead;
  const size_t stride = pass->input_stride, ahead = pass->ahead;
  Lines lines = pass->lines;
  const int dot_bits = has_table ? 8 : bits, group_log2 = __builtin_ctz(matrix.group);
  // With few rows a step is whole turns of the planes. Each load then keeps one stride, which processors follow.
  const int step = max(span, rows > STREAMING_ROWS || bits % 4 == 0 ? UNIT : bits % 2 ? 4 * UNIT : 2 * UNIT);
  const Ints table = spread_table(pass->matrix->table);
  Floats totals[DOT_ROWS][PARTS];
  UNROLL for (int r = 0; r < rows; ++r)
    UNROLL for (int p = 0; p < PARTS; ++p)
      totals[r][p] = pass->continues ? AT(pass->out + r * pass->out_stride + p * LANES) : (Floats){0};
  for (int start = 0; start < pass->units * UNIT; start += step, lines = lines_after(lines, step / UNIT * bits)) {
    UNROLL for (int first = 0; first < step; first += span, inputs += span + sizeof(SpanEnd)) {
      if (first >= max(span, UNIT) && start + first >= pass->units * UNIT) break;
      if (first % UNIT == 0) __builtin_prefetch(later_scales += pass->scale_step, 0, 2);
      Ints sums[DOT_ROWS][PARTS];
      UNROLL for (int r = 0; r < rows; ++r)
        UNROLL for (int p = 0; p < PARTS; ++p) sums[r][p] = splat_int(end_of(inputs + r * stride, span)->start);
      UNROLL for (int word = 0; word < span / 4; ++word) {
        const int in_step = first / 4 + word;
        if (in_step * bits % 8 < bits) __builtin_prefetch(line_at(&lines, in_step * bits / 8) + ahead, 0, 2);
        Ints weights[PARTS];
        UNROLL for (int p = 0; p < PARTS; ++p) {
          weights[p] = (Ints)codes_of(&lines, p, in_step, bits);
          if (has_table) weights[p] = look_up(table, weights[p]);
        }
        UNROLL for (int r = 0; r < rows; ++r)
          UNROLL for (int p = 0; p < PARTS; ++p)
            sums[r][p] = dot(sums[r][p], weights[p], (const Word*)(inputs + r * stride), word, dot_bits);
      }
      const int group = (start + first) >> group_log2;
      UNROLL for (int p = 0; p < PARTS; ++p) {
        Floats scales;
        if (pass->scales) scales = AT(pass->scales[group].scale + p * LANES);
        else scales = load_items(pass->stored_scales + group * TILE * 2, p, 16);
        UNROLL for (int r = 0; r < rows; ++r) {
          const Floats sum = __builtin_convertvector(finish_dot(sums[r][p], dot_bits), Floats);
          totals[r][p] = fused(sum, scales * end_of(inputs + r * stride, span)->scale, totals[r][p]);
        }
      }
      if (!matrix.offsets) continue;
      UNROLL for (int p = 0; p < PARTS; ++p)
        UNROLL for (int r = 0; r < rows; ++r) {
          const float sum = end_of(inputs + r * stride, span)->sum;
          totals[r][p] = fused(AT(pass->scales[group].offset + p * LANES), splat(sum), totals[r][p]);
        }
    }
  }
  UNROLL for (int r = 0; r < rows; ++r)
    UNROLL for (int p = 0; p < PARTS; ++p) AT(pass->out + r * pass->out_stride + p * LANES) = totals[r][p];
}

// One copy of the loops for each number of rows, and each shape of span that a format has.
#define EACH_PASS(X) \
  X(2, 0, 16) X(2, 0, 32) X(2, 0, 64) X(3, 0, 16) X(3, 0, 32) X(3, 0, 64) X(4, 0, 32) X(4, 0, 64) X(4, 1, 16) \
  X(4, 1, 32) X(5, 0, 32) X(5, 0, 64) X(6, 0, 16) X(6, 0, 32) X(6, 0, 64) X(8, 0, 32) X(8, 0, 64)
#define DEFINE_PASS(BITS, TABLE, SPAN) \
  static __attribute__((noinline)) void pass_##BITS##_##TABLE##_##SPAN(const Pass* pass, int rows) { \
    UNROLL for (int count = 1; count <= DOT_ROWS; ++count) \
      if (count == rows) multiply_pass(pass, count, BITS, TABLE, SPAN); \
  }
#define CHOOSE_PASS(BITS, TABLE, SPAN) \
  if (m->bits == BITS && (m->codes == TABLE_CODES) == TABLE && span == SPAN) return pass_##BITS##_##TABLE##_##SPAN;
EACH_PASS(DEFINE_PASS)

typedef void (*RunPass)(const Pass*, int rows);
INLINE RunPass pass_for(const Matrix* m, int span) {
  EACH_PASS(CHOOSE_PASS)
  return NULL;
}

static void integer_tile(const Op* op, int tile, Tensor x, Tensor y, int rows, int streams) {
  const Matrix* m = &op->matrix;
  const int group_log2 = __builtin_ctz(m->group), decodes = m->offsets || m->scales != SCALES_FP16;
  const int span = op->piece, groups = m->inputs >> group_log2, passes = (rows + DOT_ROWS - 1) / DOT_ROWS;
  const int group_bytes = scale_sides(m) * scale_item_bytes(m->scales) * TILE;
  const RunPass run_pass = pass_for(m, span);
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
      const int share = (rest + left - 1) / left;
      run_pass(&pass, share);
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
