// The operations of a mixture of experts that work on one row. Routes are `chosen` ids, and then as many weights.
#pragma once
#include "arithmetic.h"

INLINE void sigmoids(const float* logits, int count, float* out) {
  for (int i = 0; i < count; i += LANES) AT(out + i) = gated(splat(1.0f), AT(logits + i));
}

// `bias` is null for a softmax. The ids are distinct and in range, whatever the logits.
static void route(const Op* op, const float* logits, const float* bias, const float* gains, float* out) {
  const int padded = round_up(op->experts, TILE), chosen = op->chosen;
  float keys[MOST_EXPERTS], scores[MOST_EXPERTS], total = 1, sum = 0;
  if (bias) sigmoids(logits, padded, scores);
  for (int i = 0; i < padded; ++i) keys[i] = i >= op->experts ? -INFINITY : bias ? scores[i] + bias[i] : logits[i];
  if (!bias) total = sum_exponentials(keys, padded, largest_of(keys, padded), scores);
  int ids[MOST_CHOSEN];
  for (int expert = 0; expert < op->experts; ++expert) {
    int place = min(expert, chosen - 1);
    if (expert >= chosen && !(keys[expert] > keys[ids[place]])) continue;
    for (; place && keys[expert] > keys[ids[place - 1]]; --place) ids[place] = ids[place - 1];
    ids[place] = expert;
  }
  for (int slot = 0; slot < chosen; ++slot) sum += scores[ids[slot]] / total;
  const float divisor = op->window ? sum + op->factor : 1;
  for (int slot = 0; slot < chosen; ++slot) {
    out[slot] = ids[slot];
    out[chosen + slot] = scores[ids[slot]] / total / divisor * gains[ids[slot]];
  }
}

// `piece` counts the groups, and `window` those that stay.
static void best_groups_bias(const Op* op, const float* logits, const float* bias, float* out) {
  const int size = op->width / op->piece;
  float sums[MOST_EXPERTS / 2];
  sigmoids(logits, op->width, out);
  for (int group = 0; group < op->piece; ++group) {
    float best = -INFINITY, second = -INFINITY;
    for (int i = group * size; i < (group + 1) * size; ++i) {
      second = fmaxf(second, fminf(best, out[i] + bias[i]));
      best = fmaxf(best, out[i] + bias[i]);
    }
    sums[group] = best + second;
  }
  for (int group = 0; group < op->piece; ++group) {
    int better = 0;
    for (int other = 0; other < op->piece; ++other) better += sums[other] > sums[group];
    for (int i = group * size; i < (group + 1) * size; ++i) out[i] = better < op->window ? bias[i] : -1e9f;
  }
}

static void expert_bias(const Op* op, const float* routes, const float* bias, float* out) {
  const int width = op->width / op->chosen;
  for (int slot = 0; slot < op->chosen; ++slot)
    memcpy(out + slot * width, bias + (int)routes[slot] * width, sizeof(float) * width);
}

static void expert_sum(const Op* op, const float* x, const float* routes, float* out) {
  for (int i = 0; i < op->width; i += LANES) {
    Floats sum = {0};
    for (int slot = 0; slot < op->chosen; ++slot)
      sum = fused(splat(routes[op->chosen + slot]), AT(x + slot * op->width + i), sum);
    AT(out + i) = sum;
  }
}

INLINE Floats clamped_swiglu(Floats gate, Floats up, float alpha, float limit) {
  const Floats least = splat(-limit), low_gate = -larger(least, -gate);
  return gated(low_gate, alpha * low_gate) * (1.0f - larger(least, -larger(least, up)));
}
