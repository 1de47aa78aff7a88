// Kernels that only move memory. They run outside the step's graph.
#include "block.cuh"
#include "kv_cache.cuh"
#include "matrix.cuh"

constexpr int MAX_MOVES = 64;

struct KeepArguments {
  uint4* cache;
  Region region;
  int bits, all_strips, first_slot, count;
  int slots[MAX_MOVES];
};

// Moves the accepted path to consecutive slots in a region's layers. Slots rise, so none is overwritten unread.
KERNEL(keep, KeepArguments, 128) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x, stride = slot_stride(args.bits), strip = index / stride;
  if (strip >= args.all_strips) return;
  uint4* cache = args.cache + args.region.start;
  auto at = [&](int slot) {
    return cache_at(cache, args.bits, args.all_strips, strip, args.region.wrapped(slot)) + index % stride;
  };
  auto scale = [&](int slot) { return scale_at(cache, args.bits, args.all_strips, strip, args.region.wrapped(slot)); };
  for (int i = 0; i < args.count; ++i) {
    if (args.slots[i] == args.first_slot + i) continue;
    *at(args.first_slot + i) = *at(args.slots[i]);
    if (args.bits < 16 && index % stride == 0) *scale(args.first_slot + i) = *scale(args.slots[i]);
  }
}

struct PackArguments {
  Matrix matrix;
  const unsigned char* codes;  // some rows of a matrix, as a bundle holds them
  const Half* scales;
  const int* lines;  // where each row goes
  int inputs;
};

// blockIdx.x is the row.
KERNEL(pack, PackArguments, 128) {
  const Matrix& matrix = args.matrix;
  const int line = args.lines[blockIdx.x], bytes = args.inputs * matrix.bits / 8, words = matrix.bits / 4;
  const unsigned char* codes = args.codes + size_t(blockIdx.x) * bytes;
  for (int index = threadIdx.x; index * 4 < bytes; index += blockDim.x) {
    unsigned word = 0, spread = 0;
    for (int i = 0; i < min(4, bytes - index * 4); ++i) word |= unsigned(codes[index * 4 + i]) << 8 * i;
    for (int i = 0; i < 8; ++i) spread |= (word >> 4 * i & 15) << nibble_shift(i);
    *matrix.word_of(line, index / words, index % words) = matrix.bits == 4 ? spread : word;
  }
  const int groups = matrix.bits == 16 ? 0 : args.inputs / SLAB >> matrix.group_shift << matrix.shifted;
  for (int group = threadIdx.x; group < groups; group += blockDim.x)
    *matrix.scale_of(line, group) = args.scales[size_t(blockIdx.x) * groups + group];
}

struct ReadArguments {
  const uint4* memory;
  size_t count;
};

// Measures bandwidth.
KERNEL(read_memory, ReadArguments, 256) {
  follow_previous_kernel();
  __shared__ volatile unsigned sink;
  const size_t stride = size_t(gridDim.x) * blockDim.x;
  unsigned mixed = 0;
#pragma unroll 4
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < args.count; i += stride) {
    const uint4 value = load_once(args.memory + i);
    mixed ^= value.x ^ value.y ^ value.z ^ value.w;
  }
  if (mixed == 0x9e3779b9) sink = mixed;  // or the loads would be dropped
}
