// Gated DeltaNet and Mamba-2 over a tree. A part is one head of one segment.
// A head's state is [value size / TILE][key size][TILE], so that a tile stays in L1 while all rows pass over it.
// Every token changes it by `advance` alone, whether in a prompt, a tree or a replay, which keeps the bits.
#pragma once
#include "state.h"

// A record is a key, an update, and a tile whose first float is the decay.
INLINE int record_floats(const StateEntry* e) { return e->key_size + e->value_size + TILE; }

// to = decay * from + key * update, for the tile at `column`.
INLINE void advance(const StateEntry* e, float* to, const float* from, const float* record, int column) {
  const Floats decay = splat(record[e->key_size + e->value_size]);
  Floats update[PARTS];
  UNROLL for (int p = 0; p < PARTS; ++p) update[p] = AT(record + e->key_size + column + p * LANES);
  _Pragma("GCC unroll 4") for (int i = 0; i < e->key_size; ++i, to += TILE, from += TILE)
    UNROLL for (int p = 0; p < PARTS; ++p)
      AT(to + p * LANES) = fused(splat(record[i]), update[p], decay * AT(from + p * LANES));
}

// A tile's products with a query and, if `corrects`, with a key. Four running sums hide the latency.
INLINE void read_tile(const float* tile, const float* query, const float* key, int size, int part, Floats* by_query,
                      Floats* by_key, const int corrects) {
  Floats q[4] = {0}, k[4] = {0};
  for (int i = 0; i < size; i += 4)
    UNROLL for (int j = 0; j < 4; ++j) {
      const Floats stored = AT(tile + (i + j) * TILE + part * LANES);
      q[j] = fused(stored, splat(query[i + j]), q[j]);
      if (corrects) k[j] = fused(stored, splat(key[i + j]), k[j]);
    }
  *by_query = (q[0] + q[1]) + (q[2] + q[3]), *by_key = (k[0] + k[1]) + (k[2] + k[3]);
}

INLINE float dot_product(const float* a, const float* b, int size) {
  Floats sums[PARTS] = {0};
  for (int i = 0; i < size; i += TILE)
    UNROLL for (int p = 0; p < PARTS; ++p) sums[p] = fused(AT(a + i + p * LANES), AT(b + i + p * LANES), sums[p]);
  return total_of(sums);
}

INLINE void copy_scaled(float* to, const float* from, int size, float factor) {
  for (int i = 0; i < size; i += LANES) AT(to + i) = AT(from + i) * factor;
}

typedef struct {
  const float* value;
  float *query, *record;
  float strength, overlap;  // of the update, and the query's product with the key
} Token;

// Fills in a row's query, key and decay. Rounding from double hides the differences between maths libraries.
static void prepare_token(Token* token, const Op* op, int row, int head) {
  const StateEntry* e = &op->state;
  const int size = e->key_size, is_delta = op->kind == OP_DELTA_NET, column = head / e->members * size;
  const float *query = row_of(op->a, row) + column, *key = row_of(op->b, row) + column;
  const float biased = row_of(op->more[SCAN_STEPS], row)[head] + row_of(op->more[SCAN_BIAS], 0)[head];
  float step = biased > 20 ? biased : (float)log1p(exp(biased)), query_factor = 1, key_factor = 1;
  if (is_delta) {
    query_factor = 1 / sqrtf((dot_product(query, query, size) + 1e-6f) * size);
    key_factor = 1 / sqrtf(dot_product(key, key, size) + 1e-6f);
    token->strength = (float)(1 / (1 + exp(-row_of(op->more[SCAN_STRENGTHS_OR_SKIP], row)[head])));
  } else {
    token->strength = step = step < op->factor ? op->factor : step > op->cap ? op->cap : step;
  }
  copy_scaled(token->query, query, size, query_factor);
  copy_scaled(token->record, key, size, key_factor);
  const float logarithm = step * row_of(op->more[SCAN_RATES], 0)[head];
  token->record[size + e->value_size] = logarithm < -60 ? 0 : (float)exp(logarithm);  // subnormals are slow
  token->overlap = dot_product(token->query, token->record, size);
  token->value = row_of(op->more[SCAN_VALUES], row) + head * e->value_size;
}

// Writes a row's update and output for one tile, from the state after its parent.
INLINE void read_token(const Op* op, const Token* token, const float* tile, int column, float skip, float* out,
                       const int corrects) {
  const StateEntry* e = &op->state;
  const Floats decay = splat(token->record[e->key_size + e->value_size]);
  UNROLL for (int p = 0; p < PARTS; ++p) {
    Floats by_query, by_key;
    read_tile(tile, token->query, token->record, e->key_size, p, &by_query, &by_key, corrects);
    const Floats value = AT(token->value + column + p * LANES);
    const Floats update = (corrects ? fused(-decay, by_key, value) : value) * token->strength;
    const Floats mixed = fused(update, splat(token->overlap), decay * by_query);
    AT(token->record + e->key_size + column + p * LANES) = update;
    AT(out + column + p * LANES) = corrects ? mixed : fused(value, splat(skip), mixed);
  }
}

static void scan(const Op* op, const Step* step, int part, float* scratch) {
  const StateEntry* e = &op->state;
  const Segment* segment = step->segments + part / e->heads;
  const int head = part % e->heads, size = e->key_size, floats = record_floats(e), own = head * floats;
  float* state = state_of(op, segment) + head * size * e->value_size;
  for (int column = 0; column < e->value_size; column += TILE)
    for (int i = 0; i < segment->pending_count; ++i) {
      float* tile = state + column * size;
      advance(e, tile, tile, record_of(op, segment, segment->pending[i]) + own, column);
    }

  Token tokens[MAX_ROWS];
  for (int r = 0; r < segment->rows; ++r) {
    tokens[r].query = scratch + TILE * size + r * (size + floats);
    tokens[r].record = is_final(segment) ? tokens[r].query + size : record_of(op, segment, segment->earlier + r) + own;
    prepare_token(tokens + r, op, segment->first_row + r, head);
  }
  const float skip = op->kind == OP_MAMBA2 ? row_of(op->more[SCAN_STRENGTHS_OR_SKIP], 0)[head] : 0;
  for (int column = 0; column < e->value_size; column += TILE) {
    float* kept = state + column * size;
    int held = -1;  // the node after which `scratch` holds the tile, or -1 for none
    for (int r = 0; r < segment->rows; ++r) {
      const int parent = is_final(segment) ? -1 : segment->parents[segment->earlier + r];
      int path[LOG_ROWS], count = 0, node = parent;
      for (; node >= 0 && node != held; node = segment->parents[node]) path[count++] = node;
      for (const float* from = node < 0 ? kept : scratch; count--; from = scratch, held = parent)
        advance(e, scratch, from, record_of(op, segment, path[count]) + own, column);
      float* out = row_of(op->out, segment->first_row + r) + head * e->value_size;
      if (op->kind == OP_DELTA_NET) read_token(op, tokens + r, parent < 0 ? kept : scratch, column, 0, out, 1);
      else read_token(op, tokens + r, parent < 0 ? kept : scratch, column, skip, out, 0);
      if (is_final(segment)) advance(e, kept, kept, tokens[r].record, column);
    }
  }
}
