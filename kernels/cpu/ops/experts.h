// The experts' matmuls. A step's slots are grouped by expert, so each chosen expert comes from memory once.
#pragma once
#include "linear.h"

enum { PART_TILES = 8 };  // of one expert. Its rows are gathered once for them

// The chosen experts in order, each with its members: row * chosen + slot. An entry after the last holds their end.
typedef struct { int32_t expert, first_member; } Group;
typedef struct { int32_t count; Group groups[]; } Grouping;

INLINE int32_t* members_of(Grouping* grouping) { return (int32_t*)(grouping->groups + grouping->count + 1); }

// A counting sort. `b` is the program's count of the experts that it has read.
static void group_slots(const Op* op, int rows) {
  Grouping* grouping = (Grouping*)op->out.data;
  int next[MOST_EXPERTS], count = 0, end = 0;
  memset(next, 0, sizeof(int) * op->experts);
  for (int row = 0; row < rows; ++row)
    for (int slot = 0; slot < op->chosen; ++slot) ++next[(int)row_of(op->a, row)[slot]];
  for (int expert = 0; expert < op->experts; ++expert) {
    const int size = next[expert];
    if (size) grouping->groups[count++] = (Group){expert, end};
    next[expert] = end, end += size;
  }
  grouping->groups[count].first_member = end;
  *(int64_t*)op->b.data += grouping->count = count;
  for (int row = 0; row < rows; ++row)
    for (int slot = 0; slot < op->chosen; ++slot)
      members_of(grouping)[next[(int)row_of(op->a, row)[slot]]++] = row * op->chosen + slot;
}

INLINE int tiles_in_expert(const Op* op) { return op->width / op->chosen / TILE; }
INLINE int parts_in_expert(const Op* op) { return (tiles_in_expert(op) + PART_TILES - 1) / PART_TILES; }
INLINE int count_expert_parts(const Op* op) { return ((const Grouping*)op->more[0].data)->count * parts_in_expert(op); }

// `window` is the bytes from one slot's inputs to the next, which is 0 where they share them.
INLINE char* inputs_of(const Op* op, int member) {
  return (char*)row_of(op->a, member / op->chosen) + member % op->chosen * op->window;
}
INLINE float* outputs_of(const Op* op, int member) {
  return row_of(op->out, member / op->chosen) + member % op->chosen * (op->width / op->chosen);
}

// The matmul takes rows at one stride. Any two rows have one, and more are copied side by side.
static void expert_linear(const Op* op, int part, float* scratch) {
  Grouping* grouping = (Grouping*)op->more[0].data;
  const Group* group = grouping->groups + part / parts_in_expert(op);
  const int first = part % parts_in_expert(op) * PART_TILES, tiles = min(PART_TILES, tiles_in_expert(op) - first);
  const int first_tile = group->expert * tiles_in_expert(op) + first, inputs = op->matrix.inputs;
  const size_t input_bytes = op->piece ? inputs / op->piece * (op->piece + sizeof(SpanEnd)) : sizeof(float) * inputs;
  const size_t output_bytes = sizeof(float) * tiles * TILE, stride = output_bytes + round_up(input_bytes, LINE);
  const int32_t* members = members_of(grouping) + group->first_member;
  const int32_t* end = members_of(grouping) + group[1].first_member;
  for (int rows; members < end; members += rows) {
    rows = min(end - members, max(2, sizeof(float) * GATHERED_FLOATS / stride));
    const int last = members[rows - 1];
    Tensor x = {inputs_of(op, *members), inputs_of(op, last) - inputs_of(op, *members)};
    float* outputs = outputs_of(op, *members);
    Tensor y = {(char*)(outputs + first * TILE), 4 * (outputs_of(op, last) - outputs)};
    if (rows > 2) {
      y = (Tensor){(char*)scratch, stride}, x = (Tensor){y.data + output_bytes, stride};
      for (int r = 0; r < rows; ++r) memcpy(row_of(x, r), inputs_of(op, members[r]), input_bytes);
    }
    for (int tile = 0; tile < tiles; ++tile)
      multiply_tile(op, first_tile + tile, x, (Tensor){y.data + tile * LINE, y.stride}, rows, 1);
    for (int r = 0; rows > 2 && r < rows; ++r)
      memcpy(outputs_of(op, members[r]) + first * TILE, row_of(y, r), output_bytes);
  }
}
