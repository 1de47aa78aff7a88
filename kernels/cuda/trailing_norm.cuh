// The norm that follows a matmul, done by the last of its blocks to finish. That saves a launch, and pays for a few
// rows. It sums in the order of norm_rows, and so gives the same bits.
#pragma once
#include "block.cuh"
#include "output.cuh"

struct TrailingNorm {
  const float4* weight;  // null for no norm
  Output output;         // whose width is a multiple of 8
  int* arrivals;
  int threads;  // that norm_rows would have for a row
  float epsilon;

  DEVICE void run(const float* input, int rows) const {
    const int width = output.width, warps = threads / 32;
    float4 front = {}, back = {};
    auto fetch_weights = [&](int column) {
      if (column < width) front = weight[column / 4], back = weight[column / 4 + 1];
    };
    fetch_weights(threadIdx.x * 8);  // early, since they come from memory

    float* of_warp = reinterpret_cast<float*>(dynamic_shared());  // [row][warp of norm_rows]
    for (int index = threadIdx.x / 32; index < rows * warps; index += blockDim.x / 32) {
      const float* x = input + index / warps * width;
      float squares = 0, held[4];
      for (int first = index % warps * 32 + threadIdx.x % 32; first < width; first += 4 * threads) {
#pragma unroll
        for (int n = 0; n < 4; ++n) held[n] = first + n * threads < width ? x[first + n * threads] : 0;
        for (const float value : held) squares = fmaf(value, value, squares);
      }
      squares = warp_sum(squares);
      if (threadIdx.x % 32 == 0) of_warp[index] = squares;
    }
    __syncthreads();

    for (int column = threadIdx.x * 8; column < width; fetch_weights(column += blockDim.x * 8)) {
      for (int row = 0; row < rows; ++row) {
        const float4* x = reinterpret_cast<const float4*>(input + row * width + column);
        const float4 a = x[0], b = x[1];
        float squares = 0;
        for (int warp = 0; warp < warps; ++warp) squares += of_warp[row * warps + warp];
        const float s = inverse_rms(squares, width, epsilon);
        output.put_eight(row, column, {a.x * s * front.x, a.y * s * front.y, a.z * s * front.z, a.w * s * front.w,
                                       b.x * s * back.x, b.y * s * back.y, b.z * s * back.z, b.w * s * back.w});
      }
    }
  }
};
