// Rearranges a bundle's row-major matrix into the tiles that program.h describes.
#include <string.h>

#include "machine.h"

typedef struct { const Matrix* matrix; const char *values, *scales; int first_tile; } Packing;

INLINE uint32_t swap_bits(uint32_t word, uint32_t mask, int distance) {
  const uint32_t differing = (word >> distance ^ word) & mask;
  return word ^ differing ^ differing << distance;
}

// [rows][count] items become [count][TILE]. Missing rows repeat the last, and their outputs are never read.
INLINE void transpose(char* restrict to, const char* restrict from, int rows, size_t count, const size_t item_bytes) {
  const char* lanes[TILE];
  for (int lane = 0; lane < TILE; ++lane) lanes[lane] = from + (lane < rows ? lane : rows - 1) * count * item_bytes;
  for (size_t i = 0; i < count; ++i)
    for (int lane = 0; lane < TILE; ++lane)
      memcpy(to + (i * TILE + lane) * item_bytes, lanes[lane] + i * item_bytes, item_bytes);
}

static void pack_tile(void* context, int index, int thread) {
  const Packing* packing = context;
  const Matrix* matrix = packing->matrix;
  const size_t first = (size_t)(packing->first_tile + index) * TILE;
  const size_t row_bytes = (size_t)matrix->inputs * matrix->bits / 8;
  const int rows = matrix->outputs - first;
  char* tile = matrix->data + first / TILE * tile_bytes(matrix);
  (void)thread;
  if (matrix->bits == 16) transpose(tile, packing->values + first * row_bytes, rows, matrix->inputs, 2);
  else transpose(tile + scale_bytes(matrix), packing->values + first * row_bytes, rows, row_bytes / 4, 4);
  if (matrix->bits > 8) return;

  const size_t groups = matrix->inputs / matrix->group, word_count = row_bytes / 4 * TILE;
  transpose(tile, packing->scales + first * groups * 2, rows, groups, 2);
  uint32_t* words = (uint32_t*)(tile + scale_bytes(matrix));
  if (matrix->bits == 8) for (size_t i = 0; i < word_count; ++i) words[i] ^= 0x80808080;
  else for (size_t i = 0; i < word_count; ++i) words[i] = swap_bits(swap_bits(words[i], 0xff00, 8), 0xf000f0, 4);
}

EXPORT size_t edgekit_packed_bytes(const Matrix* matrix) { return tile_count(matrix) * tile_bytes(matrix); }

// Packs the tiles from `first_tile` on, at most `tiles` of them.
EXPORT void edgekit_pack(Machine* machine, const Matrix* matrix, const char* values, const char* scales, int first_tile,
                         int tiles) {
  const int left = tile_count(matrix) - first_tile;
  pool_run(machine->pool, tiles < left ? tiles : left, pack_tile, &(Packing){matrix, values, scales, first_tile});
}
