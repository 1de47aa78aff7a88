// What compiled kernels, the fibers and the driver of the host twin know of each other.
#pragma once
#include <cstddef>
#include <cstdint>

struct alignas(16) uint4 { unsigned x, y, z, w; };
struct Index { unsigned x, y, z; };

extern Index threadIdx, blockIdx, blockDim, gridDim;

namespace twin {

struct Kernel {
  void (*body)(const void* arguments);
  size_t argument_bytes;
  unsigned most_threads;
  const char* name;
  unsigned shared_limit = 48 << 10;
};

struct Launch {
  const Kernel* kernel;
  Index grid;
  unsigned threads, shared_bytes;
  bool overlapping;
};

// Null, or what went wrong.
const char* run(const Launch& launch, const void* arguments);

// Whether an address lies in the device's memory, and so is neither shared memory nor a thread's own.
bool is_global(const void* address);

void block_barrier();
// Gives the value of another lane.
uint64_t exchange(uint64_t value, unsigned lane);
unsigned ballot(bool vote);
void mma(float* c, uint4 a, unsigned b0, unsigned b1);
uint4* dynamic_shared();
void copy_async(uint4* to, const uint4* from);
void commit_copies();
void wait_for_copies(int unfinished);
void wait_for_previous_kernel();

float widen(unsigned short half);
unsigned narrow(float first, float second);
unsigned half2_fma(unsigned a, unsigned b, unsigned c);

}  // namespace twin
