// All inline PTX. tests/twin/ptx.cuh does the same on the host, so that the other files run unchanged without a GPU.
#pragma once

#define KERNEL_SHARING_SM(name, Arguments, most_threads, blocks) \
  extern "C" __global__ void __launch_bounds__(most_threads, blocks) name(const __grid_constant__ Arguments args)
#define KERNEL(name, Arguments, most_threads) KERNEL_SHARING_SM(name, Arguments, most_threads, 1)
#define DEVICE __device__ __forceinline__

using Half = unsigned short;
using Half2 = unsigned;  // the first in the low bits

DEVICE uint4* dynamic_shared() {
  extern __shared__ uint4 memory[];
  return memory;
}

DEVICE float widen(Half value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value));
  return wide;
}

DEVICE float2 widen_both(Half2 both) {
  float2 wide;
  asm("{.reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
      : "=f"(wide.x), "=f"(wide.y)
      : "r"(both));
  return wide;
}

DEVICE Half2 narrow(float first, float second) {
  Half2 both;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(second), "f"(first));
  return both;
}

// Results below 2^-126 become zero, which saves three instructions.
DEVICE float exp2_flushed(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE Half2 half2_fma(Half2 a, Half2 b, Half2 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

DEVICE Half2 half2_subtract(Half2 a, Half2 b) {
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEVICE Half2 half2_multiply(Half2 a, Half2 b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// (bits & mask) | set, which the compiler would make two instructions.
DEVICE unsigned mask_and_set(unsigned bits, unsigned mask, unsigned set) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(set));
  return bits;
}

// As __byte_perm, but the selector's four low digits must be below 8, so that no instruction has to mask them.
DEVICE unsigned permute_bytes(unsigned low, unsigned high, unsigned selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

// c[16 x 8] += a[16 x 16] b[16 x 8]. With r = lane / 4 and c = lane % 4, a lane holds two neighbours in each of:
// a at (r, 2c), (r + 8, 2c), (r, 2c + 8), (r + 8, 2c + 8); b at (2c, r), (2c + 8, r); c at (r, 2c), (r + 8, 2c).
DEVICE void mma(float (&c)[4], uint4 a, Half2 b0, Half2 b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// For weights, which would only push activations out of L1. With .nc the assembler delays them past the wait below.
DEVICE uint4 load_once(const uint4* from) {
  uint4 value;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(from));
  return value;
}

DEVICE uint2 load_once(const uint2* from) {
  uint2 value;
  asm volatile("ld.global.L1::no_allocate.v2.u32 {%0,%1}, [%2];" : "=r"(value.x), "=r"(value.y) : "l"(from));
  return value;
}

DEVICE unsigned load_once(const unsigned* from) {
  unsigned value;
  asm volatile("ld.global.L1::no_allocate.u32 %0, [%1];" : "=r"(value) : "l"(from));
  return value;
}

DEVICE void copy_async(uint4* to_shared, const uint4* from) {
  const unsigned to = __cvta_generic_to_shared(to_shared);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Until at most this many of the thread's commits are unfinished.
template <int UNFINISHED> DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(UNFINISHED) : "memory");
}

// From sm_90 on a kernel may start while the one before runs. Until it has waited, it reads only weights and the step.
DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
