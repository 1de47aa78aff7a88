// Every two bytes remember their last writer and reader. An access must come after the writer, and a write after both:
//
//   in one block       a barrier lies between them
//   in one launch      the earlier block made a fence and then an atomic, and the later one the same atomic and then a
//                      fence. Barriers pass either half on to the block's other threads
//   in different ones  the later thread has waited for the previous kernel, or a launch between them did not overlap
//
// So a race is found whichever order the fibers happen to run in. Only g++'s instrumentation is used, not its runtime.
#include "races.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdio>
#include <map>
#include <unordered_map>
#include <vector>

#include "twin.h"

namespace twin::races {
namespace {

using Time = uint64_t;  // advances at every launch, block, barrier and fence

struct Access {
  Time time : 52, thread : 10;
  Time bytes : 2;  // a bit for each of a cell's two
};

struct Cell {
  Access write, read;
};

struct ThreadState {
  Time fenced;           // its own earlier accesses are in order
  Time fenced_for_all;   // and everybody's before this
  Time fenced_and_told;  // `fenced` at the last barrier
  const void *touched, *acquired;  // the address of an atomic, without and with a fence after it
  bool has_waited;
};

struct Release {
  const void* address;
  std::vector<Time> until;  // by thread
};

constexpr size_t PAGE = 4096;
std::unordered_map<uintptr_t, std::array<Cell, PAGE / 2>> pages;
std::map<Time, Release> releases;  // by the start of each block of this launch
std::vector<ThreadState> threads;
Time now = 1, chain_began, launch_began, block_began, last_barrier;
const char *unwatched, *unwatched_end;
char message[200];

Cell& cell_at(uintptr_t address) { return pages[address / PAGE][address % PAGE / 2]; }

// Null if `earlier` is sure to come before what the running thread does now, and otherwise what is missing.
const char* missing_order(Access earlier, const void* address) {
  const ThreadState& own = threads[threadIdx.x];
  if (earlier.time < chain_began) return nullptr;
  if (earlier.time >= block_began)
    return earlier.thread == threadIdx.x || earlier.time < last_barrier ? nullptr : "another thread, with no barrier";
  if (earlier.time < launch_began && own.has_waited) return nullptr;
  if (!is_global(address)) return nullptr;  // another block's shared memory
  if (earlier.time < launch_began) return "an earlier kernel, before the wait for it";
  const Release& release = std::prev(releases.upper_bound(earlier.time))->second;
  const bool is_acquired = own.acquired && own.acquired == release.address;
  return is_acquired && earlier.time < release.until[earlier.thread] ? nullptr : "another block, with no fence";
}

void check(Access earlier, const char* earlier_kind, const void* address, bool is_write) {
  if (const char* missing = missing_order(earlier, address); missing && !*message)
    snprintf(message, sizeof message, "thread %u of block (%u, %u, %u) %s what was %s by %s", threadIdx.x, blockIdx.x,
             blockIdx.y, blockIdx.z, is_write ? "writes" : "reads", earlier_kind, missing);
}

}  // namespace

void begin_launch(bool overlapping, const char* stacks, const char* stacks_end) {
  launch_began = ++now, unwatched = stacks, unwatched_end = stacks_end, *message = 0;
  releases.clear();
  if (overlapping) return;
  chain_began = now;
  if (pages.size() > 1 << 13) pages.clear();  // nothing that they hold matters any longer
}

void begin_block() {
  block_began = last_barrier = ++now;
  releases[now] = {};
  threads.assign(blockDim.x, {});
}

void pass_barrier() {
  last_barrier = ++now;
  ThreadState all = {};
  for (const ThreadState& thread : threads) {
    all.has_waited |= thread.has_waited, all.fenced_for_all = std::max(all.fenced_for_all, thread.fenced_for_all);
    if (thread.acquired) all.acquired = thread.acquired;
  }
  for (ThreadState& thread : threads)
    thread = {thread.fenced, all.fenced_for_all, thread.fenced, thread.touched, all.acquired, all.has_waited};
}

void fence() {
  ThreadState& own = threads[threadIdx.x];
  own.fenced = ++now, own.fenced_for_all = last_barrier, own.acquired = own.touched;
}

void atomic(const void* address) {
  ThreadState& own = threads[threadIdx.x];
  if (!is_global(address)) return;
  own.touched = address;
  Release& release = releases[block_began] = {address};
  for (const ThreadState& thread : threads)
    release.until.push_back(std::max(own.fenced_for_all, &thread == &own ? own.fenced : thread.fenced_and_told));
}

void wait_for_previous_kernel() { threads[threadIdx.x].has_waited = true; }

void access(const void* address, size_t size, bool is_write) {
  const char* first = static_cast<const char*>(address);
  if (unwatched <= first && first < unwatched_end) return;
  const Access own = {now, threadIdx.x, size == 1 ? 1u << reinterpret_cast<uintptr_t>(first) % 2 : 3u};
  for (const char* at = first; at < first + size; at += 2) {
    Cell& cell = cell_at(reinterpret_cast<uintptr_t>(at));
    if (cell.write.bytes & own.bytes) check(cell.write, "written", at, is_write);
    if (is_write && cell.read.bytes & own.bytes) check(cell.read, "read", at, is_write);
    (is_write ? cell.write : cell.read) = own;
  }
}

const char* found() { return *message ? message : nullptr; }

}  // namespace twin::races

#define HOOKS(prefix, size)                                                                           \
  void __tsan_##prefix##read##size(void* address) { twin::races::access(address, size, false); }      \
  void __tsan_##prefix##write##size(void* address) { twin::races::access(address, size, true); }

extern "C" {

HOOKS(, 1) HOOKS(, 2) HOOKS(, 4) HOOKS(, 8) HOOKS(, 16)
HOOKS(unaligned_, 2) HOOKS(unaligned_, 4) HOOKS(unaligned_, 8) HOOKS(unaligned_, 16)
void __tsan_read_range(void* address, size_t size) { twin::races::access(address, size, false); }
void __tsan_write_range(void* address, size_t size) { twin::races::access(address, size, true); }
void __tsan_init() {}

}  // extern "C"
