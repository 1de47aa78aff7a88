// Rearranges a bundle's row-major matrix into the tiles that program.h describes.
#include <string.h>

#include "machine.h"

// Some rows of a matrix, from those of `first_tile` on.
typedef struct { const Matrix* matrix; const char *values, *scales, *factors; int first_tile; } Packing;

typedef uint32_t Line __attribute__((vector_size(LINE), aligned(4)));

// Where each feature's row starts. A last tile repeats the last row, and those outputs are never read.
static void find_rows(const Packing* packing, int index, const char* source, size_t tile_size, const char* rows[TILE]) {
  const int last = packing->matrix->outputs - 1 - packing->first_tile * TILE;
  for (int lane = 0, row = index * TILE; lane < TILE; ++lane, ++row)
    rows[lane] = source + (row < last ? row : last) * (tile_size / TILE);
}

INLINE void gather(void* restrict to, const char* const rows[TILE], size_t index, const size_t item_bytes) {
  for (int lane = 0; lane < TILE; ++lane)
    memcpy((char*)to + lane * item_bytes, rows[lane] + index * item_bytes, item_bytes);
}

static void transpose(const Packing* packing, int index, const char* source, char* to, size_t size, int item_bytes) {
  const char* rows[TILE];
  find_rows(packing, index, source, size, rows);
  for (size_t item = 0; item * item_bytes * TILE < size; ++item) {
    if (item_bytes == 1) gather(to + item * TILE, rows, item, 1);
    else if (item_bytes == 2) gather(to + item * TILE * 2, rows, item, 2);
    else gather(to + item * TILE * 4, rows, item, 4);
  }
}

INLINE void pack_units(const Matrix* matrix, int tile, const char* const rows[TILE], const int bits) {
  for (int unit = 0; unit < matrix->inputs / UNIT; ++unit) {
    Line from[8], to[8] = {0};
    for (int word = 0; word < bits; ++word) gather(from + word, rows, unit * bits + word, 4);
    _Pragma("GCC unroll 32") for (int input = 0; input < UNIT; ++input) {
      const int word = input * bits / 32, at = input * bits % 32;
      const int line = input / 4 * bits / 8, shift = input / 4 * bits % 8;
      Line code = from[word] >> at;
      if (at + bits > 32) code |= from[word + 1] << (32 - at);
      code &= (1 << bits) - 1;
      to[line] |= (code << shift & 0xff) << input % 4 * 8;
      if (shift + bits > 8) to[line + 1] |= code >> (8 - shift) << input % 4 * 8;
    }
    if (bits == 8)  // these are in that order already, and the compiler drops the loop above
      for (int line = 0; line < 8; ++line) to[line] = from[line] ^ 0x80808080u * (matrix->codes == INTEGER_CODES);
    for (int line = 0; line < bits; ++line) *(Line*)tile_line(matrix, tile, unit * bits + line) = to[line];
  }
}

static void pack_tile(void* context, int index, int thread) {
  const Packing* packing = context;
  const Matrix* m = packing->matrix;
  const int tile = packing->first_tile + index;
  (void)thread;
  if (!m->group)
    return transpose(packing, index, packing->values, m->data + tile * tile_bytes(m), tile_bytes(m), m->bits / 8);
  const char* rows[TILE];
  find_rows(packing, index, packing->values, tile_bytes(m), rows);
  _Pragma("GCC unroll 8") for (int bits = 2; bits <= 8; ++bits)  // one copy of the loops for each
    if (bits == m->bits) pack_units(m, tile, rows, bits);
  transpose(packing, index, packing->scales, tile_scales(m, tile), scale_bytes(m), scale_item_bytes(m->scales));
  transpose(packing, index, packing->factors, tile_factors(m, tile), factor_bytes(m), factor_item_bytes(m->scales));
}

EXPORT size_t edgekit_packed_bytes(const Matrix* m) {
  const int tiles = tile_count(m);
  return m->group ? PLANES * plane_bytes(m) + tiles * (scale_bytes(m) + factor_bytes(m)) : tiles * tile_bytes(m);
}

// Packs the tiles from `first_tile` on, at most `tiles` of them. The arrays start with that tile's rows.
EXPORT void edgekit_pack(Machine* machine, const Matrix* matrix, const char* values, const char* scales,
                         const char* factors, int first_tile, int tiles) {
  const int left = tile_count(matrix) - first_tile;
  Packing packing = {matrix, values, scales, factors, first_tile};
  pool_run(machine->pool, tiles < left ? tiles : left, pack_tile, &packing);
}
