// A weight matrix as the tensor cores take it, in any format.
//
// Outputs are arranged in pairs, and line 2p + side is one side of pair p. A tile is 8 pairs, whose sides are rows r
// and r + 8 of an mma, so that one lane ends up with both. A chunk is 4 steps of 16 inputs, one for each mma.
// Of a tile's chunk, lane 4r + c holds inputs 4c to 4c + 3 of each step: 16 codes of pair r's first side, and then
// 16 of its second, in as many words as a code has bits.
//
// Codes of 8 or 16 bits, and those that are looked up in a table, follow each other. Others are interleaved, so that
// one mask takes two neighbours: the words' lower halves are a stream of the even codes, and the upper halves one of
// the odd. A code that does not fit a half has its high bits there, and its low bits in the next.
#pragma once
#include "output.cuh"

constexpr int TABLE_WORDS = 4;

struct Matrix {
  unsigned* codes;    // [tile][chunk][run][lane][word]
  unsigned* scales;   // [tile][chunk, or group of 128][pair][group in the chunk][scale, any offset or shift][side]
  unsigned* factors;  // of quantized scales: [tile][super-block, or the whole row][pair][scale, any offset][side]
  int tiles, chunks;
  unsigned table[TABLE_WORDS];  // each code's value plus 128, as a byte
};

// A lane loads its words in runs of 4, and then of 2 and 1 as remain. This is the length of the one with this word.
constexpr int run_length(int bits, int word) { return word < bits / 4 * 4 ? 4 : word < bits / 2 * 2 ? 2 : 1; }

// The bits of an interleaved code that lie in the next word, if it starts this far into its stream.
constexpr int spilled_bits(int bits, int start) { return start % 16 + bits > 16 ? start % 16 + bits - 16 : 0; }
