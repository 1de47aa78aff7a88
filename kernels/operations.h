// The numbers of the operations, for C, CUDA and Python alike. Each of runtimes/ir/operations has its name here.
// Those before OP_LINEAR work on each row by itself, in cpu/ops/rowwise.h and cuda/rows.cu.
#pragma once

enum Operation {
  OP_EMBED, OP_NORM, OP_SILU, OP_MULTIPLY, OP_ADD, OP_GATHER_ROWS, OP_ANGLES, OP_ROTARY, OP_QUANTIZE, OP_RANK,
  OP_COLUMNS, OP_PUT_OUT, OP_CONCATENATE, OP_SPREAD, OP_GELU, OP_SOFTCAP, OP_POSITION_SCALE, OP_SIGMOID_GATE,
  OP_SQUARED_RELU, OP_SPAN, OP_MAPPED_EMBED, OP_PREVIOUS_ROW, OP_KEEP_LARGEST,
  OP_LINEAR, OP_WRITE_KEYS, OP_WRITE_VALUES, OP_ATTENTION, OP_CONVOLUTION, OP_DELTA_NET, OP_MAMBA2,
};

// Which rows a query attends to: its own path, the path of its segment's last row, or the kept text alone.
enum Sees { SEES_PATH, SEES_SEGMENT, SEES_KEPT };

enum { LOG_ROWS = 32, MOST_TAPS = 8, MOST_LARGEST = 256 };  // as in runtimes/ir
