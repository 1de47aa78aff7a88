// Finds memory accesses that CUDA leaves unordered. It sees them in kernels compiled with -fsanitize=thread.
#pragma once
#include <cstddef>

namespace twin::races {

// Threads' own stacks are not watched.
void begin_launch(bool overlapping, const char* stacks, const char* stacks_end);
void begin_block();
void pass_barrier();
void fence();
void atomic(const void* address);
void wait_for_previous_kernel();
void access(const void* address, size_t size, bool is_write);

// Null, or the launch's first race.
const char* found();

}  // namespace twin::races
