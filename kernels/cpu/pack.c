// Rearranges a bundle's row-major matrix into the tiles that program.h describes.
#include <string.h>

#include "machine.h"

typedef struct { const Matrix* matrix; const char *values, *scales; int first_tile; } Packing;

INLINE uint32_t swap_bits(uint32_t word, uint32_t mask, int distance) {
  const uint32_t differing = (word >> distance ^ word) & mask;
  return word ^ differing ^ differing << distance;
}

// Where each feature's row starts. A last tile repeats the last row, and those outputs are never read.
static void find_rows(const Matrix* matrix, int tile, const char* source, size_t row_bytes, const char* rows[TILE]) {
  for (int lane = 0, row = tile * TILE; lane < TILE; ++lane, ++row)
    rows[lane] = source + (row < matrix->outputs ? row : matrix->outputs - 1) * row_bytes;
}

INLINE void gather(void* restrict to, const char* const rows[TILE], size_t index, const size_t item_bytes) {
  for (int lane = 0; lane < TILE; ++lane)
    memcpy((char*)to + lane * item_bytes, rows[lane] + index * item_bytes, item_bytes);
}

static void pack_tile(void* context, int index, int thread) {
  const Packing* packing = context;
  const Matrix matrix = *packing->matrix;
  const int tile = packing->first_tile + index;
  const char* rows[TILE];
  (void)thread;
  find_rows(&matrix, tile, packing->values, tile_bytes(&matrix) / TILE, rows);
  if (matrix.bits > 8) {
    char* to = matrix.data + tile * tile_bytes(&matrix);
    for (size_t i = 0; i < (size_t)matrix.inputs; ++i) {
      if (matrix.bits == 16) gather(to + i * TILE * 2, rows, i, 2);
      else gather(to + i * TILE * 4, rows, i, 4);
    }
    return;
  }
  for (size_t line = 0; line < tile_bytes(&matrix) / LINE; ++line) {
    uint32_t words[TILE], *to = (uint32_t*)tile_line(&matrix, tile, line);
    gather(words, rows, line, 4);
    if (matrix.bits == 8) for (int i = 0; i < TILE; ++i) to[i] = words[i] ^ 0x80808080;
    else for (int i = 0; i < TILE; ++i) to[i] = swap_bits(swap_bits(words[i], 0xff00, 8), 0xf000f0, 4);
  }
  find_rows(&matrix, tile, packing->scales, scale_bytes(&matrix) / TILE, rows);
  for (int item = 0; item < matrix.inputs / matrix.group << matrix.shifted; ++item)
    gather(tile_scales(&matrix, tile) + item * TILE * 2, rows, item, 2);
}

EXPORT size_t edgekit_packed_bytes(const Matrix* matrix) {
  const int tiles = tile_count(matrix);
  return matrix->bits > 8 ? tiles * tile_bytes(matrix) : PLANES * plane_bytes(matrix) + tiles * scale_bytes(matrix);
}

// Packs the tiles from `first_tile` on, at most `tiles` of them.
EXPORT void edgekit_pack(Machine* machine, const Matrix* matrix, const char* values, const char* scales, int first_tile,
                         int tiles) {
  const int left = tile_count(matrix) - first_tile;
  pool_run(machine->pool, tiles < left ? tiles : left, pack_tile, &(Packing){matrix, values, scales, first_tile});
}
