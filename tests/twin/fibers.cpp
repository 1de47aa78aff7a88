// Runs a grid with a fiber for each thread. Blocks, warps and lanes go in random order, and a warp runs on until it
// meets a barrier, so that a missing one shows. TWIN_SEED changes the order.
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "arithmetic.h"
#include "races.h"
#include "switch.h"

Index threadIdx, blockIdx, blockDim, gridDim;

extern "C" __attribute__((weak)) void __asan_unpoison_memory_region(void* address, size_t size);

namespace twin {
namespace {

constexpr size_t STACK_BYTES = (128 << 10) + 320;  // not a power of two, or all would share a few cache sets

struct Copy {
  uint4* to;
  const uint4* from;
  int commit;
};

struct Thread {
  void* stack;
  std::vector<Copy> copies;
  int commits;
};

struct Warp {
  unsigned ready[32], ready_count, arrived, turn, products;
  bool multiplies;
  uint64_t values[2][32];  // a lane may enter the next exchange before another has read this one
  Fragments fragments[32];
};

char* const stacks = static_cast<char*>(
    mmap(nullptr, 1024 * STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
Thread threads[1024];
Warp warps[32];
std::vector<unsigned> at_barrier;
unsigned unfinished;
bool has_waited;
const char* fault;
void* host_stack;
uint4* shared;
const Kernel* kernel;
const void* arguments;
std::map<std::string, unsigned> most_products;  // by kernel
unsigned all_products;

unsigned random_below(unsigned count) {
  static uint64_t state = getenv("TWIN_SEED") ? atoll(getenv("TWIN_SEED")) : 0;
  state = state * 6364136223846793005 + 1442695040888963407;
  return (state >> 32) * count >> 32;
}

void make_ready(unsigned thread) { warps[thread / 32].ready[warps[thread / 32].ready_count++] = thread; }

// Returns when the caller is next chosen, or for the host, when no thread can run.
void switch_from(void** own_stack) {
  const unsigned warp_count = blockDim.x / 32;
  Warp* warp = &warps[threadIdx.x / 32];
  if (!warp->ready_count) {
    if (at_barrier.size() == unfinished) {
      for (unsigned thread : at_barrier) make_ready(thread);
      at_barrier.clear();
      races::pass_barrier();
    }
    const unsigned first = random_below(warp_count);
    for (unsigned i = 0; i < warp_count; ++i)
      if ((warp = &warps[(first + i) % warp_count])->ready_count) break;
    if (!warp->ready_count) return twin_switch(own_stack, host_stack);
  }
  unsigned& chosen = warp->ready[random_below(warp->ready_count)];
  threadIdx.x = chosen;
  chosen = warp->ready[--warp->ready_count];
  if (own_stack != &threads[threadIdx.x].stack) twin_switch(own_stack, threads[threadIdx.x].stack);
}

void pause() { switch_from(&threads[threadIdx.x].stack); }

void run_thread() {
  kernel->body(arguments);
  if (!threads[threadIdx.x].copies.empty()) fault = "a thread ended before its copies";
  --unfinished;
  pause();
}

void meet_warp(Warp& warp, bool multiplies) {
  if (warp.arrived && warp.multiplies != multiplies) fault = "the lanes of a warp met in different instructions";
  warp.multiplies = multiplies;
  if (++warp.arrived == 32) {
    if (multiplies && !fault) multiply_fragments(warp.fragments);
    if (multiplies) most_products[kernel->name] = std::max(most_products[kernel->name], ++warp.products);
    warp.arrived = 0, warp.turn ^= 1;
    for (unsigned lane = 0; lane < 32; ++lane) make_ready(threadIdx.x / 32 * 32 + lane);
  }
  pause();
}

const uint64_t* values_of_warp(uint64_t value) {
  Warp& warp = warps[threadIdx.x / 32];
  uint64_t* values = warp.values[warp.turn];
  values[threadIdx.x % 32] = value;
  meet_warp(warp, false);
  return values;
}

void run_block() {
  races::begin_block();
  at_barrier.clear();
  for (unsigned thread = 0; thread < blockDim.x; ++thread) {
    threads[thread].stack = fresh_stack(stacks + (thread + 1) * STACK_BYTES, run_thread);
    threads[thread].copies.clear();
    warps[thread / 32].arrived = warps[thread / 32].products = 0;
    at_barrier.push_back(thread);
  }
  unfinished = blockDim.x;
  switch_from(&host_stack);
  if (!unfinished) return;
  fault = "some threads wait for others that never come";
  // Their frames never return, and the address sanitiser's marks on those would trip the next kernel.
  if (__asan_unpoison_memory_region) __asan_unpoison_memory_region(stacks, blockDim.x * STACK_BYTES);
}

}  // namespace

const char* run(const Launch& launch, const void* launch_arguments) {
  kernel = launch.kernel, arguments = launch_arguments;
  gridDim = launch.grid, blockDim = {launch.threads, 1, 1};
  fault = nullptr, has_waited = false;
  races::begin_launch(launch.overlapping, stacks, stacks + 1024 * STACK_BYTES);
  shared = static_cast<uint4*>(malloc(launch.shared_bytes));
  std::vector<unsigned> order(gridDim.x * gridDim.y * gridDim.z);
  std::iota(order.begin(), order.end(), 0);
  for (unsigned left = order.size(); left && !fault; --left) {
    std::swap(order[random_below(left)], order[left - 1]);
    const unsigned block = order[left - 1];
    blockIdx = {block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y};
    memset(shared, 0xff, launch.shared_bytes);
    run_block();
    if (races::found()) fault = races::found();
  }
  free(shared);
  return launch.overlapping && !has_waited && !fault ? "a kernel that overlaps never waited" : fault;
}

// The most products that one warp of this kernel has made since the last call. It stands for the kernel's latency.
extern "C" unsigned twin_longest_chain(const char* name) { return std::exchange(most_products[name], 0); }

// All warps' products since the last call.
extern "C" unsigned twin_products() { return std::exchange(all_products, 0); }

void block_barrier() {
  at_barrier.push_back(threadIdx.x);
  pause();
}

uint64_t exchange(uint64_t value, unsigned lane) { return values_of_warp(value)[lane]; }

unsigned ballot(bool vote) {
  const uint64_t* votes = values_of_warp(vote);
  unsigned all = 0;
  for (int lane = 0; lane < 32; ++lane) all |= unsigned(votes[lane]) << lane;
  return all;
}

void mma(float* c, uint4 a, unsigned b0, unsigned b1) {
  all_products += threadIdx.x % 32 == 0;
  Warp& warp = warps[threadIdx.x / 32];
  warp.fragments[threadIdx.x % 32] = {c, a, b0, b1};
  meet_warp(warp, true);
}

uint4* dynamic_shared() { return shared; }

void copy_async(uint4* to, const uint4* from) {
  threads[threadIdx.x].copies.push_back({to, from, threads[threadIdx.x].commits});
}

void commit_copies() { ++threads[threadIdx.x].commits; }

void wait_for_copies(int unfinished_commits) {
  Thread& thread = threads[threadIdx.x];
  auto copy = thread.copies.begin();
  for (; copy != thread.copies.end() && copy->commit < thread.commits - unfinished_commits; ++copy) {
    races::access(copy->to, sizeof(uint4), true);
    *copy->to = *copy->from;
  }
  thread.copies.erase(thread.copies.begin(), copy);
}

void wait_for_previous_kernel() {
  has_waited = true;
  races::wait_for_previous_kernel();
}

}  // namespace twin
