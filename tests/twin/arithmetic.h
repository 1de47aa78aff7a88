// fp16 and the tensor cores' product, on whole warps.
#pragma once
#include "twin.h"

namespace twin {

struct Fragments {
  float* c;
  uint4 a;
  unsigned b0, b1;
};

void multiply_fragments(const Fragments (&lanes)[32]);

}  // namespace twin
