// Activations, as fp32 rows and as the fp16 operand of a matmul. A kernel writes whichever forms will be read.
#pragma once
#include "ptx.cuh"

constexpr int CHUNK = 64;  // inputs that a matmul takes at a time, as two slabs
constexpr int SLAB = 32;
constexpr int OPERAND_ROWS = 512 + 8;  // the most in a step, and some more so that chunks fall in different cache sets

// An operand is zero up to a whole chunk, and a warp reads 512 bytes of it at once. A lane gets four columns from each
// half of a slab, so that one mma takes 16 neighbours, which is the smallest group of weights.
struct Output {
  float* floats;  // [row][width]
  Half* operand;  // [chunk][row / 8][slab][row % 8][column % 16 / 4][half of the slab][4]
  int width;

  DEVICE void put(unsigned row, unsigned column, float value) const {
    if (column >= width) return;
    if (floats) floats[size_t(row) * width + column] = value;
    if (operand) *in_operand(row, column) = narrow(value, 0);
  }

  // Where the column and the width are multiples of 8.
  DEVICE void put_eight(unsigned row, unsigned column, const float (&x)[8]) const {
    if (floats) {
      float4* to = reinterpret_cast<float4*>(floats + size_t(row) * width + column);
      to[0] = {x[0], x[1], x[2], x[3]}, to[1] = {x[4], x[5], x[6], x[7]};
    }
    if (operand) {
      uint2* to = reinterpret_cast<uint2*>(in_operand(row, column));
      to[0] = {narrow(x[0], x[1]), narrow(x[2], x[3])}, to[2] = {narrow(x[4], x[5]), narrow(x[6], x[7])};
    }
  }

  DEVICE Half* in_operand(unsigned row, unsigned column) const {
    const int fragment = (column / CHUNK * (OPERAND_ROWS / 8) + row / 8) * 2 + column / SLAB % 2;
    return operand + (fragment * 8 + row % 8) * SLAB + column % 16 / 4 * 8 + column / 16 % 2 * 4 + column % 4;
  }
};

DEVICE float silu(float x) { return x / (1 + expf(-x)); }
DEVICE float gelu(float x) { return x / (1 + expf(-1.5957691216f * x * (1 + 0.044715f * x * x))); }
DEVICE float clamped_swiglu(float gate, float up, float alpha, float limit) {
  gate = gate > limit ? limit : gate;  // unlike fminf, this keeps a NaN
  return gate / (1 + expf(-alpha * gate)) * (1 + (up > limit ? limit : up < -limit ? -limit : up));
}
DEVICE float softcap(float x, float cap) { return cap * tanhf(x / cap); }

DEVICE float2 rotate(float2 x, float cosine, float sine) {
  return {x.x * cosine - x.y * sine, x.y * cosine + x.x * sine};
}

// A sum of squares that overflowed would otherwise turn the row into zeros, which look like a result.
DEVICE float inverse_rms(float squares, int count, float epsilon) {
  return 1 / sqrtf(squares / count + epsilon) + (squares - squares);
}
