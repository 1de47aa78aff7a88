// The threads and the instruction set that run a program.
#pragma once
#include "pool.h"
#include "program.h"

typedef struct {
  const Kernels* kernels;
  Pool* pool;
  int threads;
  float* scratch;  // for attention, scans and experts: [threads][scratch_floats]
  size_t scratch_floats;
} Machine;

typedef struct Program {
  const Machine* machine;
  const Op* ops;
  const CacheEntry* entries;
  int64_t op_count, entry_count;
  int64_t cached_ops;  // that bring the caches up to date, which is all that a step without results needs
} Program;
