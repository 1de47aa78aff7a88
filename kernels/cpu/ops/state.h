// A recurrent layer's memory: its state after the kept text, and a log with a record of each provisional row.
// A step first replays the records that were accepted. Each part has its own share of both, so none waits for another.
#pragma once
#include <string.h>

#include "arithmetic.h"

INLINE float* state_of(const Op* op, const Segment* segment) { return (float*)(segment->cache + op->state.offset); }

INLINE float* record_of(const Op* op, const Segment* segment, int node) {
  return (float*)(segment->cache + op->state.log_offset + node * op->state.log_stride);
}

// A chain too long for the log goes straight into the state.
INLINE int is_final(const Segment* segment) { return segment->rows > LOG_ROWS; }
