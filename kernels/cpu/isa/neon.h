// The vector operations of every aarch64 processor with the dot product extension.
#pragma once
#include "../ops/vector.h"

INLINE Floats fused(Floats a, Floats b, Floats c) { return (Floats)vfmaq_f32(c, a, b); }
INLINE Floats larger(Floats a, Floats b) { return (Floats)vmaxq_f32(a, b); }
INLINE Ints larger_ints(Ints a, Ints b) { return (Ints)vmaxq_s32(a, b); }
INLINE Floats load_halves(const void* from) { return (Floats)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
INLINE Ints load_bytes(const void* from) {
  return (Ints)vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(*(const Word*)from)))));
}
INLINE void store_halves(void* to, Floats values) { vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(values))); }
INLINE void store_bytes(int8_t* to, Ints values) {
  const int16x4_t shorts = vmovn_s32(values);
  *(Word*)to = vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0);
}

INLINE int32_t dot_start(int32_t front, int32_t back, int bits) { return -middle_code(bits) * (front + back); }
INLINE Ints dot(Ints sum, Ints weights, const Word* words, int at, int bits) {
  const int8x16_t codes = (int8x16_t)weights, four = vld1q_s8((const int8_t*)(words + at / 4 * 4));
  (void)bits;
  switch (at % 4) {  // naming a lane, which must be a literal, spares a load and a vector slot for each word
    case 0: return (Ints)vdotq_laneq_s32(sum, codes, four, 0);
    case 1: return (Ints)vdotq_laneq_s32(sum, codes, four, 1);
    case 2: return (Ints)vdotq_laneq_s32(sum, codes, four, 2);
    default: return (Ints)vdotq_laneq_s32(sum, codes, four, 3);
  }
}
INLINE Ints finish_dot(Ints earlier, Ints sum) { return earlier + sum; }

INLINE Ints spread_table(const void* table) { return *(const Ints*)table; }
INLINE Ints look_up(Ints table, Ints nibbles) { return (Ints)vqtbl1q_s8((int8x16_t)table, (uint8x16_t)nibbles); }
