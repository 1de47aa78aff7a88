// A step's slots, grouped by expert. The router writes them, and each block of an experts' matmul takes one task.
#pragma once
#include "operations.h"

constexpr int TASK_SLOTS = 32;  // the most tokens in a matmul's block. An expert with more has several tasks

struct Task {
  int expert, count;        // the tasks after the last have a count of 0
  int members[TASK_SLOTS];  // row * MOST_CHOSEN + slot, in any order
};
