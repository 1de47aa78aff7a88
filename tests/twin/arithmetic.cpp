#include "arithmetic.h"

#include <initializer_list>

namespace twin {

float widen(unsigned short half) { return __builtin_bit_cast(_Float16, half); }

unsigned narrow(float first, float second) {
  auto bits = [](float value) { return unsigned(__builtin_bit_cast(unsigned short, _Float16(value))); };
  return bits(first) | bits(second) << 16;
}

unsigned half2_fma(unsigned a, unsigned b, unsigned c) {
  return narrow(widen(a) * widen(b) + widen(c), widen(a >> 16) * widen(b >> 16) + widen(c >> 16));
}

// The layout is that of mma.m16n8k16, as kernels/cuda/ptx.cuh gives it.
void multiply_fragments(const Fragments (&lanes)[32]) {
  using Row = float __attribute__((vector_size(32)));
  float a[16][16];
  Row b[16], product[16] = {};
  for (int lane = 0; lane < 32; ++lane) {
    const Fragments& own = lanes[lane];
    for (int i : {0, 1}) {
      const int r = lane / 4, k = lane % 4 * 2 + i, shift = 16 * i;
      a[r][k] = widen(own.a.x >> shift), a[r + 8][k] = widen(own.a.y >> shift);
      a[r][k + 8] = widen(own.a.z >> shift), a[r + 8][k + 8] = widen(own.a.w >> shift);
      b[k][r] = widen(own.b0 >> shift), b[k + 8][r] = widen(own.b1 >> shift);
    }
  }
  for (int k = 0; k < 16; ++k)
    for (int row = 0; row < 16; ++row) product[row] += a[row][k] * b[k];
  for (int lane = 0; lane < 32; ++lane)
    for (int i = 0; i < 4; ++i) lanes[lane].c[i] += product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
}

}  // namespace twin
