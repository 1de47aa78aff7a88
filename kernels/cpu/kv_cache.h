// Where a slot's keys and values lie in the KV cache.
// Within a block, a head's keys are [CACHE_BLOCK / TILE][head_size][TILE], and its values [CACHE_BLOCK][head_size].
// With 8 or 4 bits they are signed codes, and a float scale for each slot follows them.
#pragma once
#include <string.h>

#include "program.h"

INLINE int is_quantized(const CacheEntry* e) { return e->bits <= 8; }
INLINE size_t item_bytes(const CacheEntry* e, size_t items) { return items * e->bits / 8; }
INLINE size_t head_bytes(const CacheEntry* e) {
  return item_bytes(e, CACHE_BLOCK * e->head_size) + is_quantized(e) * CACHE_BLOCK * sizeof(float);
}

// The head's share of the block that holds the slot.
INLINE char* head_block(char* cache, const CacheEntry* e, int head, int slot) {
  const int block = slot / CACHE_BLOCK;
  return cache + (block < e->blocks ? block : block % e->blocks) * e->block_bytes + e->offset + head * head_bytes(e);
}
INLINE float* slot_scales(char* block, const CacheEntry* e) {
  return (float*)(block + item_bytes(e, CACHE_BLOCK * e->head_size));
}
INLINE size_t first_item(const CacheEntry* e, int slot) {
  const size_t at = slot % CACHE_BLOCK;
  return e->is_keys ? at / TILE * TILE * e->head_size + at % TILE : at * e->head_size;
}
INLINE size_t item_step(const CacheEntry* e) { return e->is_keys ? TILE : 1; }

// A tile of 4-bit codes is two words, of the even items and of the odd ones, which one broadcast deals to the lanes.
INLINE size_t nibble_of(size_t item) { return item / TILE * TILE + item % 2 * 8 + item % TILE / 2; }

INLINE uint32_t get_item(const char* block, size_t item, const int bits) {
  uint32_t value = 0;
  if (bits == 4) return (uint8_t)block[nibble_of(item) / 2] >> nibble_of(item) % 2 * 4 & 15;
  memcpy(&value, block + item * (bits / 8), bits / 8);
  return value;
}

INLINE void set_item(char* block, size_t item, const int bits, uint32_t value) {
  if (bits == 4) {
    const int shift = nibble_of(item) % 2 * 4;
    char* byte = block + nibble_of(item) / 2;
    *byte = (*byte & ~(15 << shift)) | (value & 15) << shift;
  } else {
    memcpy(block + item * (bits / 8), &value, bits / 8);
  }
}

// Runs the statement with BITS as a constant, so that the compiler makes one copy of it for each width.
#define WITH_BITS(bits, statement)                     \
  switch (bits) {                                      \
    case 4: { enum { BITS = 4 }; statement; break; }   \
    case 8: { enum { BITS = 8 }; statement; break; }   \
    case 16: { enum { BITS = 16 }; statement; break; } \
    default: { enum { BITS = 32 }; statement; }        \
  }
