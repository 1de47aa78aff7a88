// Elementwise operations that a kernel applies to each of its results, such as a gate or the residual sum.
#pragma once
#include "operations.h"
#include "output.cuh"

constexpr int MOST_FOLLOWERS = 3;

struct Follower {
  const float* other;  // rows, or a constant with a stride of 0
  int stride;
  int operation;       // OP_ADD, OP_MULTIPLY or OP_SILU
  int gates;           // whether `other` goes through SiLU first
};

struct Results {
  Output output;
  Follower followers[MOST_FOLLOWERS];
  int count;

  DEVICE void put(int row, int column, float value) const {
#pragma unroll
    for (int i = 0; i < MOST_FOLLOWERS; ++i) {
      if (i >= count) break;
      const Follower& next = followers[i];
      const float other = next.other ? next.other[row * next.stride + column] : 0;
      if (next.operation == OP_SILU) value = silu(value);
      else value = next.operation == OP_ADD ? value + other : value * (next.gates ? silu(other) : other);
    }
    output.put(row, column, value);
  }
};
