// Runs a small layer through every operation and weight format, and prints a digest of the results' bits for each
// instruction set. It needs no Python, so it also runs under emulators and sanitisers.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "half.h"
#include "kv_cache.h"
#include "machine.h"

const char* edgekit_instruction_set(int index);
Machine* edgekit_open(int instruction_set, int threads, int context);
void edgekit_close(Machine*);
size_t edgekit_packed_bytes(const Matrix*);
void edgekit_pack(Machine*, const Matrix*, const char*, const char*, const char*, int first_tile, int tiles);
void edgekit_step(const Program*, const int32_t* words);
void edgekit_keep(const Program*, char* cache, int length, const int32_t* path, int count);

enum { WIDTH = 768, KV_HEADS = 2, VOCABULARY = 101, CONTEXT = 192, TAPS = 4, SCAN_HEADS = 8, KEY_SIZE = 32 };
enum { ROWS = 64, EXPERTS = 10, CHOSEN = 3, EXPERT_WIDTH = 16, SLOTS = CHOSEN * EXPERT_WIDTH };

static uint64_t state, digest;
static void* blocks[112];
static int block_count;

static uint32_t draw(void) { return (state = state * 6364136223846793005u + 1) >> 32; }
static float draw_float(void) { return (int32_t)draw() * 0x1p-31f; }
static void* zeros(size_t bytes) { return blocks[block_count++] = calloc(bytes, 1); }
static Tensor rows_of(int floats) { return (Tensor){zeros(ROWS * floats * 4), floats * 4}; }

static void absorb(const void* data, size_t bytes) {
  for (size_t i = 0; i < bytes; ++i) digest = (digest ^ ((const uint8_t*)data)[i]) * 0x100000001b3;
}

static Tensor random_vector(int count) {
  float* values = zeros(count * 4);
  for (int i = 0; i < count; ++i) values[i] = draw_float();
  return (Tensor){(char*)values, 0};
}

static void draw_scale(char* to, int kind, float size) {
  const float scale = draw_float() * size;
  const uint16_t half = float_to_half(scale);
  if (kind == SCALES_FP16) memcpy(to, &half, 2);
  else if (kind == SCALES_FP32) memcpy(to, &scale, 4);
  else *to = kind == SCALES_E8M0 ? 130 + draw() % 4 : draw() % (kind == SCALES_FP8 ? 112 : 256);
}

// If it `is_extreme`, each output repeats one byte: the largest or smallest codes, signed or not.
static Matrix new_matrix(Machine* machine, int outputs, Matrix matrix, int is_extreme) {
  matrix.outputs = outputs, matrix.inputs = WIDTH;
  const int count = outputs * WIDTH, bits = matrix.bits, kind = matrix.scales;
  const float size = matrix.codes ? 1.0f / 512 : ldexpf(0.5f, -bits);
  char *values = zeros(count * bits / 8), *scales = zeros(count), *factors = zeros(count);
  for (int i = 0; i < count; ++i) {
    if (bits == 32) ((float*)values)[i] = draw_float() / 8;
    else if (bits == 16) ((uint16_t*)values)[i] = float_to_half(draw_float() / 8);
    else values[i * bits / 8] = is_extreme ? (uint8_t[]){0xff, 0, 0x7f, 0x80}[i / WIDTH % 4] : draw();
  }
  for (int i = 0; i < count / 8; ++i) {
    draw_scale(scales + i * scale_item_bytes(kind), kind, size);
    draw_scale(factors + i * factor_item_bytes(kind), kind == SCALES_INT8 ? SCALES_FP16 : SCALES_FP32, size / 128);
  }
  for (int i = 0; i < TABLE_WORDS; ++i) matrix.table[i] = draw() | 0x01010101;
  matrix.data = zeros(edgekit_packed_bytes(&matrix));
  edgekit_pack(machine, &matrix, values, scales, factors, 0, tile_count(&matrix));
  return matrix;
}

static Matrix random_matrix(Machine* machine, int outputs, Matrix format) {
  return new_matrix(machine, outputs, format, 0);
}

// Random codes and activations cancel, and never come near overflowing a narrow sum.
static void absorb_largest_sums(Machine* machine, Matrix format, int span) {
  const Tensor x = rows_of(WIDTH), spans = rows_of(WIDTH), y = rows_of(TILE);
  for (int i = 0; i < 2 * WIDTH; ++i) row_of(x, 0)[i] = i < WIDTH ? 1 : -1;
  const Matrix matrix = new_matrix(machine, TILE, format, 1);
  Op ops[] = {
      {.kind = OP_QUANTIZE, .starts_stage = 1, .width = WIDTH, .piece = span, .out = spans, .a = x, .b = x,
       .matrix = matrix},
      {.kind = OP_LINEAR, .starts_stage = 1, .width = TILE, .piece = span, .out = y, .a = spans, .matrix = matrix},
  };
  const int32_t two_rows[24 + 4 * ROWS] = {1, 0, 0, 0, 0, 2, 2, [26] = -1, 0, 0, 1};
  edgekit_step(&(Program){machine, ops, NULL, 2, 0, 2}, two_rows);
  absorb(y.data, 2 * y.stride);
}

// Places a state and its log at the end of the cache so far.
static StateEntry add_state(size_t* end, int state_floats, int record_floats) {
  const size_t log = *end + state_floats * 4;
  const StateEntry entry = {*end, log, record_floats * 4, SCAN_HEADS, 2, KEY_SIZE, WIDTH / SCAN_HEADS};
  *end = entry.log_offset + LOG_ROWS * entry.log_stride;
  return entry;
}

static Op scan_of(int kind, size_t* end, Tensor out, Tensor a, Tensor b) {
  const Tensor rates = random_vector(SCAN_HEADS), third = kind == OP_MAMBA2 ? random_vector(SCAN_HEADS) : b;
  const Tensor bias = random_vector(SCAN_HEADS);
  for (int head = 0; head < SCAN_HEADS; ++head) row_of(rates, 0)[head] = -fabsf(row_of(rates, 0)[head]) / 8;
  return (Op){.kind = kind, .cap = 2, .out = out, .a = a, .b = b, .more = {a, b, third, bias, rates},
              .state = add_state(end, KEY_SIZE * WIDTH, WIDTH + SCAN_HEADS * (KEY_SIZE + TILE))};
}

static int check_format(Machine* machine, Matrix format, int head_size, int window, int cache_bits) {
  const int span = format.codes == FP8_CODES ? 0 : format.group > 64 ? 64 : format.group;
  const int kv_width = KV_HEADS * head_size;
  CacheEntry keys = {0, 0, (window == 9 ? 128 : CONTEXT) / CACHE_BLOCK, KV_HEADS, head_size, cache_bits,
                     .is_keys = 1};
  keys.block_bytes = 2 * KV_HEADS * head_bytes(&keys);
  const CacheEntry values = {keys.block_bytes / 2, keys.block_bytes, keys.blocks, KV_HEADS, head_size, cache_bits,
                             .is_keys = 0};
  size_t end = keys.blocks * keys.block_bytes;
  const CacheEntry residuals = {end, KV_HEADS * head_bytes(&keys), 3, KV_HEADS * (cache_bits == 4), head_size, 4,
                                .is_keys = 1, .is_ring = 1};
  end += residuals.blocks * residuals.block_bytes;
  const StateEntry tail = add_state(&end, (TAPS - 1) * WIDTH, WIDTH);
  const Matrix table = random_matrix(machine, VOCABULARY, format);
  const Matrix for_keys = random_matrix(machine, kv_width, format);
  const Tensor x = rows_of(WIDTH), q = rows_of(WIDTH), turned = rows_of(WIDTH), mixed = rows_of(WIDTH);
  const Tensor k = rows_of(kv_width), angles = rows_of(head_size), logits = rows_of(112), best = rows_of(CANDIDATES);
  const Tensor spans = span ? rows_of(WIDTH / span * (span + sizeof(SpanEnd)) / 4) : x, tiles = rows_of(1);
  const Op round_x = {.kind = span ? OP_QUANTIZE : OP_SILU, .piece = span, .out = spans, .a = x, .matrix = table};
  const Tensor taps = random_vector(TAPS * WIDTH);
  const Op delta_net = scan_of(OP_DELTA_NET, &end, turned, mixed, q);
  const Op mamba = scan_of(OP_MAMBA2, &end, mixed, turned, x);
  const Tensor scores = rows_of(TILE), bias = rows_of(TILE), routes = rows_of(TILE), groups = rows_of(TILE);
  const Tensor slots = rows_of(SLOTS), gates = rows_of(SLOTS), summed = rows_of(EXPERT_WIDTH);
  const Tensor gains = random_vector(TILE);
  Op ops[] = {
      {.kind = OP_EMBED, .out = mixed, .matrix = table},
      {.kind = OP_NORM, .piece = WIDTH, .factor = 1e-5f, .out = x, .a = mixed, .b = random_vector(WIDTH)},
      round_x,
      {.kind = OP_LINEAR, .piece = span, .out = q, .a = spans, .matrix = random_matrix(machine, WIDTH, format)},
      {.kind = OP_LINEAR, .piece = span, .out = k, .a = spans, .matrix = for_keys},
      {.kind = OP_SPAN, .width = EXPERTS, .out = scores, .a = q},
      {.kind = OP_BEST_GROUPS_BIAS, .width = EXPERTS, .piece = 5, .window = 2, .out = bias, .a = scores, .b = gains},
      {.kind = window ? OP_SIGMOID_ROUTER : OP_SOFTMAX_ROUTER, .window = 1, .out = routes, .a = scores,
       .b = window ? bias : gains, .more = {gains}},
      {.kind = OP_GROUP_SLOTS, .out = groups, .a = routes, .b = rows_of(1)},
      {.kind = OP_EXPERT_LINEAR, .width = SLOTS, .piece = span, .out = slots, .a = spans, .more = {groups},
       .matrix = random_matrix(machine, EXPERTS * EXPERT_WIDTH, format)},
      {.kind = OP_EXPERT_BIAS, .width = SLOTS, .out = gates, .a = routes, .b = random_vector(EXPERTS * EXPERT_WIDTH)},
      {.kind = OP_CLAMPED_SWIGLU, .width = SLOTS, .factor = 1.7f, .cap = 0.8f, .out = slots, .a = gates, .b = slots},
      {.kind = OP_EXPERT_SUM, .width = EXPERT_WIDTH, .out = summed, .a = slots, .b = routes},
      {.kind = OP_ADD, .width = EXPERT_WIDTH, .out = q, .a = q, .b = summed},
      {.kind = OP_ANGLES, .width = head_size, .out = angles, .a = random_vector(head_size / 2)},
      {.kind = OP_ROTARY, .piece = head_size, .out = turned, .a = q, .b = angles},
      {.kind = OP_WRITE_KEYS, .a = k, .keys = keys, .residuals = residuals},
      {.kind = OP_WRITE_VALUES, .a = q, .values = values},
      {.kind = OP_ATTENTION, .piece = head_size, .window = window, .sinks = window == 20 ? 16 : 0, .factor = 0.5f,
       .cap = window == 70 ? 5 : 0, .has_sink_scores = head_size == 64, .out = mixed, .a = turned, .b = gains,
       .keys = keys, .values = values, .residuals = residuals},
      {.kind = OP_SILU, .out = turned, .a = mixed},
      {.kind = OP_GELU, .out = mixed, .a = turned},
      {.kind = OP_LAYER_NORM, .piece = WIDTH, .factor = 1e-5f, .out = turned, .a = mixed, .b = random_vector(WIDTH)},
      {.kind = OP_EXACT_GELU, .out = mixed, .a = turned},
      {.kind = OP_CLAMP, .out = mixed, .a = mixed, .b = {(char*)(float[]){-0.1f, 1.5f}, 0}},
      {.kind = OP_SOFTCAP, .factor = 2, .out = turned, .a = mixed},
      {.kind = OP_CONVOLUTION, .piece = TAPS, .out = mixed, .a = turned, .b = taps, .state = tail},
      delta_net,
      mamba,
      {.kind = OP_SIGMOID_GATE, .out = turned, .a = mixed, .b = q},
      {.kind = OP_SQUARED_RELU, .out = mixed, .a = turned},
      {.kind = OP_SPAN, .width = 32, .piece = 48, .out = mixed, .a = q},
      {.kind = OP_PREVIOUS_ROW, .out = turned, .a = mixed},
      {.kind = OP_ADD, .out = turned, .a = turned, .b = mixed},
      {.kind = OP_MULTIPLY, .out = mixed, .a = turned, .b = q},
      {.kind = OP_ADD, .out = turned, .a = mixed, .b = x},
      {.kind = OP_GATHER_ROWS, .out = x, .a = turned},
      round_x,
      {.kind = OP_LINEAR, .piece = span, .out = q, .a = spans, .matrix = table},
      {.kind = OP_BEST_TILES, .width = 1, .piece = 3, .window = VOCABULARY, .out = tiles, .a = q, .b = rows_of(1)},
      {.kind = OP_RESCORE, .piece = span, .factor = 1, .out = logits, .a = spans, .b = q, .more = {tiles},
       .matrix = table},
      {.kind = OP_KEEP_LARGEST, .width = VOCABULARY, .piece = 16, .out = mixed, .a = logits},
      {.kind = OP_RANK, .width = VOCABULARY, .out = best, .a = mixed, .b = rows_of(CANDIDATES)},
  };
  const int op_count = sizeof ops / sizeof *ops;
  for (Op* op = ops; op < ops + op_count; ++op) {
    op->starts_stage = 1, op->experts = EXPERTS, op->chosen = CHOSEN;
    op->on_selected = op >= ops + op_count - 7;
    if (!op->width) op->width = WIDTH;
    if (!op->a.data) op->a = x;
    if (!op->b.data) op->b = x;
  }

  int32_t path[ROWS], length = 0, finite = 1, pending = 0;
  const Program program = {machine, ops, (CacheEntry[]){keys, values}, op_count, 2, op_count};
  enum { TABLE_STRIDE = WIDTH / TILE * 4, TABLE_BYTES = (CONTEXT / CACHE_BLOCK + 2) * TABLE_STRIDE };
  char *cache = zeros(end), *block_weights = zeros(TABLE_BYTES);
  static const int sizes[] = {64, 57, 1, 2, 3, 4, 5, 6, 7, 8, 9, 17};
  for (int round = 0; round < 12; ++round) {
    const int rows = sizes[round];
    const uintptr_t address = (uintptr_t)cache;
    int32_t words[24 + 4 * ROWS] = {1, address >> 31, address & INT32_MAX, length, 0, rows, rows, pending};
    const uintptr_t table = (uintptr_t)block_weights;
    memcpy(words + 20, (int32_t[]){round % 3 == 2, table >> 31, table & INT32_MAX, TABLE_STRIDE}, 16);  // some skim
    int32_t *tokens = words + 24, *parents = tokens + rows, *selected = parents + rows;
    memcpy(selected + rows, path + ROWS - pending, pending * sizeof *path);
    for (int r = 0; r < rows; ++r) {
      tokens[r] = draw() % VOCABULARY, selected[r] = r;
      parents[r] = round < 2 || r == 0 ? r - 1 : (int)(draw() % r);
    }
    edgekit_step(&program, words);
    absorb(block_weights, TABLE_BYTES);
    for (int r = 0; r < rows; ++r) {
      absorb(row_of(logits, r), VOCABULARY * 4);
      absorb(row_of(best, r), CANDIDATES * 4);
      finite &= isnormal(row_of(logits, r)[0]);
    }
    int count = 0;
    for (int r = rows - 1; r >= 0; r = parents[r]) path[ROWS - ++count] = r;
    edgekit_keep(&program, cache, length, path + ROWS - count, count);
    length += count, pending = rows > LOG_ROWS ? 0 : count;
  }
  if (span) absorb_largest_sums(machine, format, span);
  while (block_count) free(blocks[--block_count]);
  return finite;
}

static int is_named(const char* set, char** names) {
  while (*names && strcmp(*names, set)) ++names;
  return *names != NULL;
}

// Any arguments name the sets to run.
int main(int count, char** arguments) {
  static const int caches[][3] = {{64, 0, 16}, {96, 20, 4}, {16, 0, 8}, {32, 70, 16},
                                  {64, 0, 4},  {48, 0, 8}, {64, 9, 32}};
#define FORMAT(...) {NULL, 0, 0, __VA_ARGS__, {0}}
  static const Matrix formats[] = {
      FORMAT(4, 32, INTEGER_CODES, SCALES_FP16, SHIFTS),     FORMAT(4, 64, INTEGER_CODES, SCALES_FP16, NO_OFFSETS),
      FORMAT(2, 16, INTEGER_CODES, SCALES_INT8, OFFSETS),    FORMAT(3, 128, INTEGER_CODES, SCALES_FP16, NO_OFFSETS),
      FORMAT(5, 64, INTEGER_CODES, SCALES_FP16, NO_OFFSETS), FORMAT(6, 16, INTEGER_CODES, SCALES_INT8, NO_OFFSETS),
      FORMAT(8, 128, INTEGER_CODES, SCALES_FP16, NO_OFFSETS), FORMAT(4, 16, TABLE_CODES, SCALES_FP8, NO_OFFSETS),
      FORMAT(4, 32, TABLE_CODES, SCALES_E8M0, NO_OFFSETS),   FORMAT(8, 64, FP8_CODES, SCALES_FP32, NO_OFFSETS),
      FORMAT(16, 0, INTEGER_CODES, SCALES_FP16, NO_OFFSETS), FORMAT(32, 0, INTEGER_CODES, SCALES_FP16, NO_OFFSETS),
  };
  for (int set = 0; edgekit_instruction_set(set); ++set) {
    if (count > 1 && !is_named(edgekit_instruction_set(set), arguments + 1)) continue;
    Machine* machine = edgekit_open(set, 3, CONTEXT);
    state = digest = 1;
    for (size_t f = 0; f < sizeof formats / sizeof *formats; ++f)
      if (!check_format(machine, formats[f], caches[f % 7][0], caches[f % 7][1], caches[f % 7][2])) return 1;
    printf("%s %016llx\n", edgekit_instruction_set(set), (unsigned long long)digest);
    edgekit_close(machine);
  }
  return 0;
}
