// The inner loops of a quantized matmul: some of a tile's groups times a few rows, with sums in registers.
#pragma once
#include "scales.h"

enum { STREAMING_ROWS = 4 };
enum { MOST_SUMS = 16 };  // in registers at once
// Kinds of pass. Plain scales are fp16 without offsets: not testing for others saves AVX2 a twentieth of a tree.
enum { PLAIN_SCALES, ANY_SCALES, WITH_TABLE };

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
  int rows, units, continues, ahead, scale_step;
} Pass;

// The codes of inputs 4 * word to 4 * word + 3, a byte each.
INLINE Bits codes_of(const Lines* lines, int part, const int word, const int bits) {
  const int line = word * bits / 8, shift = word * bits % 8, low = min(bits, 8 - shift);
  const Bits codes = ((const Bits*)line_at(lines, line))[part] >> shift & 0x01010101u * ((1 << low) - 1);
  if (low == bits) return codes;
  return codes | (((const Bits*)line_at(lines, line + 1))[part] << low & 0x01010101u * ((1 << bits) - (1 << low)));
}

// One span of inputs, for some rows and some of a tile's registers.
typedef struct {
  const Lines* lines;
  const char* inputs;
  size_t stride, ahead;
  Ints table;
  int first_word, words, rows, last_row, first_part, parts, bits, has_table;
} Span;

INLINE Ints weights_of(const Span* span, int part, int word) {
  const Ints codes = (Ints)codes_of(span->lines, span->first_part + part, span->first_word + word, span->bits);
  return span->has_table ? look_up(span->table, codes) : codes;
}
INLINE const Word* words_of(const Span* span, int row) {
  return (const Word*)(span->inputs + min(row, span->last_row) * span->stride);
}
INLINE const SpanEnd* end_of(const Span* span, int row) { return (const SpanEnd*)(words_of(span, row) + span->words); }

INLINE void fetch_ahead(const Span* span, int word) {
  const int bit = (span->first_word + word) * span->bits;
  if (!span->first_part && bit % 8 < span->bits) __builtin_prefetch(line_at(span->lines, bit / 8) + span->ahead, 0, 2);
}

INLINE void sum_by_rows(const Span* span, Ints sums[DOT_ROWS][PARTS]) {
  const int bits = span->has_table ? 8 : span->bits;
  const int run = min(WORDS_PER_RUN(bits), span->words), is_whole = WORDS_PER_RUN(bits) == WHOLE_SPAN;
  Ints running[DOT_ROWS][PARTS];
  UNROLL for (int r = 0; r < span->rows; ++r)
    UNROLL for (int p = 0; p < span->parts; ++p) {
      running[r][p] = splat_int(is_whole ? end_of(span, r)->start : 0);
      sums[r][p] = splat_int(is_whole ? 0 : end_of(span, r)->start);
    }
  UNROLL for (int word = 0; word < span->words; ++word) {
    fetch_ahead(span, word);
    Ints weights[PARTS];
    UNROLL for (int p = 0; p < span->parts; ++p) weights[p] = weights_of(span, p, word);
    UNROLL for (int r = 0; r < span->rows; ++r)
      UNROLL for (int p = 0; p < span->parts; ++p) {
        running[r][p] = dot(running[r][p], weights[p], words_of(span, r), word, bits);
        if ((word + 1) % run == 0) sums[r][p] = finish_dot(sums[r][p], running[r][p]), running[r][p] = (Ints){0};
      }
  }
}

#ifdef DOTS_PAIRS
INLINE int in_pairs(int rows) { return rows > DOT_ROWS / 2; }  // with fewer, the shuffles cost what pairs save
INLINE void sum_by_pairs(const Span* span, Ints sums[DOT_ROWS][PARTS]) {
  Ints pairs[DOT_ROWS / 2][PARTS][2] = {0};
  const Word* words[DOT_ROWS];
  UNROLL for (int r = 0; r < span->rows; ++r) words[r] = words_of(span, r);
  UNROLL for (int word = 0; word < span->words; word += 2) {
    fetch_ahead(span, word), fetch_ahead(span, word + 1);
    Ints rows[DOT_ROWS / 2];
    UNROLL for (int r = 0; r < span->rows; r += 2) {
      if (!word) __asm__ volatile("" : "+r"(words[r]), "+r"(words[r + 1]));  // or they are spilled for the next parts
      rows[r / 2] = pair_of_rows(words[r], words[r + 1], word);
    }
    UNROLL for (int p = 0; p < span->parts; ++p) {
      const Ints first = weights_of(span, p, word), second = weights_of(span, p, word + 1);
      UNROLL for (int pair = 0; pair < span->rows / 2; ++pair) dot_pair(pairs[pair][p], first, second, rows[pair]);
    }
  }
  UNROLL for (int r = 0; r < span->rows; ++r)
    UNROLL for (int p = 0; p < span->parts; ++p)
      sums[r][p] = row_of_pair(pairs[r / 2][p], r % 2) + end_of(span, r)->start;
}
#else
INLINE int in_pairs(int rows) { return (void)rows, 0; }
#define sum_by_pairs sum_by_rows
#endif

// With pairs, loops for every number of rows would take minutes to compile. A pass fills up by repeating its last row.
INLINE int padded_rows(int rows) { return in_pairs(rows) ? DOT_ROWS : rows; }

// Integer sums are exact, and each span's is added to the output in order: bits do not depend on `rows`.
INLINE void multiply_pass(const Pass* pass, const int rows, const int bits, const int kind, const int length) {
  const int has_table = kind == WITH_TABLE, is_decoded = kind != PLAIN_SCALES && pass->scales;
  const Matrix matrix = *pass->matrix;
  const char *inputs = pass->inputs, *later_scales = pass->stored_scales + pass->ahead;
  const size_t stride = pass->input_stride, ahead = pass->ahead;
  Lines lines = pass->lines;
  const int group_log2 = __builtin_ctz(matrix.group), parts = rows * PARTS > MOST_SUMS ? PARTS / 2 : PARTS;
  const int last = in_pairs(rows) ? max(pass->rows - 1, rows / 2) : rows - 1;
  // With few rows a step is whole turns of the planes. Each load then keeps one stride, which processors follow.
  const int step = max(length, rows > STREAMING_ROWS || bits % 4 == 0 ? UNIT : bits % 2 ? 4 * UNIT : 2 * UNIT);
  const Ints table = spread_table(pass->matrix->table);
  Floats totals[DOT_ROWS][PARTS];
  UNROLL for (int r = 0; r < rows; ++r)
    UNROLL for (int p = 0; p < PARTS; ++p)
      totals[r][p] = pass->continues ? AT(pass->out + min(r, last) * pass->out_stride + p * LANES) : (Floats){0};
  for (int start = 0; start < pass->units * UNIT; start += step, lines = lines_after(lines, step / UNIT * bits)) {
    UNROLL for (int first = 0; first < step; first += length, inputs += length + sizeof(SpanEnd)) {
      if (first >= max(length, UNIT) && start + first >= pass->units * UNIT) break;
      if (first % UNIT == 0) __builtin_prefetch(later_scales += pass->scale_step, 0, 2);
      const int group = (start + first) >> group_log2;
      UNROLL for (int part = 0; part < PARTS; part += parts) {
        const Span span = {&lines, inputs, stride, ahead, table, first / 4, length / 4,
                           rows,   last,   part,   parts, bits,  has_table};
        Ints sums[DOT_ROWS][PARTS];
        if (in_pairs(rows)) sum_by_pairs(&span, sums);
        else sum_by_rows(&span, sums);
        UNROLL for (int p = part; p < part + parts; ++p) {
          Floats scales;
          if (is_decoded) scales = AT(pass->scales[group].scale + p * LANES);
          else scales = load_items(pass->stored_scales + group * TILE * 2, p, 16);
          UNROLL for (int r = 0; r < rows; ++r) {
            const Floats sum = __builtin_convertvector(sums[r][p - part], Floats);
            totals[r][p] = fused(sum, scales * end_of(&span, r)->scale, totals[r][p]);
          }
        }
        if (kind == PLAIN_SCALES || !matrix.offsets) continue;
        UNROLL for (int p = part; p < part + parts; ++p)
          UNROLL for (int r = 0; r < rows; ++r) {
            const float sum = end_of(&span, r)->sum;
            totals[r][p] = fused(AT(pass->scales[group].offset + p * LANES), splat(sum), totals[r][p]);
          }
      }
    }
  }
  UNROLL for (int r = 0; r < rows; ++r)
    UNROLL for (int p = 0; p < PARTS; ++p) AT(pass->out + min(r, last) * pass->out_stride + p * LANES) = totals[r][p];
}

// One copy of the loops for each number of rows, and each shape of span that a format has. The first that fits is run.
#define EACH_PASS(X) \
  X(2, ANY_SCALES, 16) X(2, ANY_SCALES, 32) X(2, ANY_SCALES, 64) \
  X(3, ANY_SCALES, 16) X(3, ANY_SCALES, 32) X(3, ANY_SCALES, 64) \
  X(4, PLAIN_SCALES, 64) X(4, ANY_SCALES, 32) X(4, ANY_SCALES, 64) X(4, WITH_TABLE, 16) X(4, WITH_TABLE, 32) \
  X(5, ANY_SCALES, 32) X(5, ANY_SCALES, 64) \
  X(6, ANY_SCALES, 16) X(6, ANY_SCALES, 32) X(6, ANY_SCALES, 64) \
  X(8, ANY_SCALES, 32) X(8, ANY_SCALES, 64)
#define DEFINE_PASS(BITS, KIND, SPAN) \
  static __attribute__((noinline)) void pass_##BITS##_##KIND##_##SPAN(const Pass* pass) { \
    const int rows = padded_rows(pass->rows); \
    UNROLL for (int count = 1; count <= DOT_ROWS; ++count) \
      if (count == padded_rows(count) && count == rows) multiply_pass(pass, count, BITS, KIND, SPAN); \
  }
#define CHOOSE_PASS(BITS, KIND, SPAN) \
  if (m->bits == BITS && span == SPAN && (kind == KIND || (kind == PLAIN_SCALES && KIND == ANY_SCALES))) \
    return pass_##BITS##_##KIND##_##SPAN;
EACH_PASS(DEFINE_PASS)

typedef void (*RunPass)(const Pass*);
INLINE RunPass pass_for(const Matrix* m, int span, int decodes) {
  const int kind = m->codes == TABLE_CODES ? WITH_TABLE : decodes ? ANY_SCALES : PLAIN_SCALES;
  EACH_PASS(CHOOSE_PASS)
  return NULL;
}
