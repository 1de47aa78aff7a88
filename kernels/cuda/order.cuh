// A score and a token as one integer that sorts by the score, and puts the lowest id first among equals.
#pragma once
#include "ptx.cuh"

using Key = unsigned long long;

DEVICE Key key_of(float score, int token) {
  const unsigned bits = __float_as_uint(score + 0.0f);  // both zeros are equal
  return Key(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~unsigned(token);
}

DEVICE int token_of(Key key) { return key ? ~unsigned(key) : 0; }

DEVICE float score_of(Key key) {
  const unsigned bits = key >> 32;
  return __uint_as_float(bits >> 31 ? bits & 0x7fffffff : ~bits);
}
