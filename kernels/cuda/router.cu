// Chooses each row's experts, and groups the slots into tasks. It is one block, in which a warp takes a row at a time.
#include "block.cuh"
#include "order.cuh"
#include "tasks.cuh"

struct RouterArguments {
  const int* rows;
  const float *logits, *bias, *gains;  // a softmax has no bias
  float* routes;
  Task* tasks;
  int* experts_read;  // in the host's memory
  int logits_stride, bias_stride, experts, chosen, normalizes, most_tasks;
  float epsilon;
};

// Lane s finds slot s, and returns its expert. The ids are distinct and in range, whatever the logits.
DEVICE int route_row(const RouterArguments& args, int row) {
  const int lane = threadIdx.x % 32;
  const float *logits = args.logits + row * args.logits_stride, *bias = args.bias + row * args.bias_stride;
  auto sigmoid = [&](int expert) { return 1 / (1 + expf(-logits[expert])); };
  auto best_up_to = [&](Key bound) {
    Key best = 0;
    for (int expert = lane; expert < args.experts; expert += 32) {
      const Key key = key_of(args.bias ? sigmoid(expert) + bias[expert] : logits[expert], expert);
      if (key <= bound) best = max(best, key);
    }
    return best;
  };
  int own = 0;
  Key offer = best_up_to(~Key(0));
  for (int slot = 0; slot < args.chosen; ++slot) {
    const Key best = warp_max(offer);
    if (lane == slot) own = token_of(best);
    if (offer == best) offer = best_up_to(best - 1);
  }
  float score = sigmoid(own);
  if (!args.bias) {
    const float peak = logits[__shfl_sync(ALL_LANES, own, 0)];
    float total = 0;
    for (int expert = lane; expert < args.experts; expert += 32) total += expf(logits[expert] - peak);
    score = expf(logits[own] - peak) / warp_sum(total);
  }
  if (args.normalizes) score /= warp_sum(lane < args.chosen ? score : 0) + args.epsilon;
  if (lane < args.chosen) {
    float* routes = args.routes + row * 2 * args.chosen;
    routes[lane] = own, routes[args.chosen + lane] = score * args.gains[own];
  }
  return own;
}

KERNEL(router, RouterArguments, 1024) {
  __shared__ int counts[MOST_EXPERTS], next_places[MOST_EXPERTS], task_count, used;
  const int rows = *args.rows, lane = threadIdx.x % 32, warps = blockDim.x / 32;
  for (int expert = threadIdx.x; expert < args.experts; expert += blockDim.x) counts[expert] = 0;
  if (threadIdx.x == 0) task_count = used = 0;
  follow_previous_kernel();
  __syncthreads();
  for (int row = threadIdx.x / 32; row < rows; row += warps) {
    const int expert = route_row(args, row);
    if (lane < args.chosen) atomicAdd(&counts[expert], 1);
  }
  __syncthreads();
  for (int expert = threadIdx.x; expert < args.experts; expert += blockDim.x) {
    if (!counts[expert]) continue;
    atomicAdd(&used, 1);
    int task = atomicAdd(&task_count, (counts[expert] + TASK_SLOTS - 1) / TASK_SLOTS);
    next_places[expert] = task * TASK_SLOTS;
    for (int left = counts[expert]; left > 0; left -= TASK_SLOTS, ++task)
      args.tasks[task].expert = expert, args.tasks[task].count = min(left, TASK_SLOTS);
  }
  __syncthreads();
  for (int row = threadIdx.x / 32; row < rows && lane < args.chosen; row += warps) {
    const int place = atomicAdd(&next_places[int(args.routes[row * 2 * args.chosen + lane])], 1);
    args.tasks[place / TASK_SLOTS].members[place % TASK_SLOTS] = row * MOST_CHOSEN + lane;
  }
  for (int task = task_count + threadIdx.x; task < args.most_tasks; task += blockDim.x) args.tasks[task].count = 0;
  if (threadIdx.x == 0) *args.experts_read = used;
}
