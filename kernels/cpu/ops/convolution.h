// A causal depthwise convolution over a tree. A part is some channels of one segment, with their tail and their log.
#pragma once
#include "state.h"

enum { CHANNELS = 512 };

INLINE int convolution_parts(const Op* op) { return (op->width + CHANNELS - 1) / CHANNELS; }

// Shifts the tail, which starts at the latest row, to take one more.
static void push_row(float* tail, const float* row, int tail_rows, int width, int count) {
  for (int i = tail_rows - 1; i >= 0; --i)
    memcpy(tail + i * width, i ? tail + (i - 1) * width : row, count * sizeof(float));
}

static void convolution(const Op* op, const Step* step, int part) {
  const Segment* segment = step->segments + part / convolution_parts(op);
  const int first = part % convolution_parts(op) * CHANNELS, count = min(CHANNELS, op->width - first);
  const int taps = op->piece, width = op->width, first_row = segment->first_row;
  float* tail = state_of(op, segment) + first;
  const float* weight = row_of(op->b, 0) + first;
  for (int i = 0; i < segment->pending_count; ++i)
    push_row(tail, record_of(op, segment, segment->pending[i]) + first, taps - 1, width, count);

  for (int r = 0; r < segment->rows; ++r) {
    float* out = row_of(op->out, first_row + r) + first;
    for (int tap = 0, node = segment->earlier + r, beyond = 0; tap < taps; ++tap) {
      const float* x = node < 0                  ? tail + beyond++ * width
                       : node < segment->earlier ? record_of(op, segment, node) + first
                                                 : row_of(op->a, first_row + node - segment->earlier) + first;
      for (int i = 0; i < count; i += LANES)
        AT(out + i) = fused(AT(x + i), AT(weight + tap * width + i), tap ? AT(out + i) : (Floats){0});
      if (node >= 0) node = segment->parents[node];
    }
  }
  for (int r = is_final(segment) ? segment->rows - taps : 0; r < segment->rows; ++r) {
    const float* x = row_of(op->a, first_row + r) + first;
    if (is_final(segment)) push_row(tail, x, taps - 1, width, count);
    else memcpy(record_of(op, segment, segment->earlier + r) + first, x, count * sizeof(float));
  }
}
