// Attention for trees and for prefill. A block takes 16 queries that share a key head, counted through rows and heads.
//
// Positions are dealt out in tiles of 16: first to a block's four warps, then to `parts`. Warps are merged in order,
// and then parts. That depends on positions alone, so a row gets the same bits in any tree and any chunk of a prompt.
// Grid: (tiles of queries, sections of key heads, parts). With many rows, one block takes all parts in turn.
#include "attention_tile.cuh"

constexpr int WARPS = 4;
constexpr int RECORD = OWN_STRIPS * 8 + 1;  // float4 for a query: its sums, then its peak and total

struct AttentionArguments {
  Heads heads;
  Output output;
  float4* records;  // [tile of queries][section][part][query]
  int* arrivals;
  int window, sinks, bidirectional, parts;
  float scale, cap;  // both to powers of two
};

// An eighth of one query's softmax over some of the positions.
struct Merged {
  float peak = NEVER, total = 0;
  float4 sums[OWN_STRIPS] = {};

  DEVICE void add(const Merged& other) {
    if (other.total == 0) return;
    const float highest = fmaxf(peak, other.peak), own = exp2f(peak - highest), theirs = exp2f(other.peak - highest);
    auto mix = [&](float a, float b) { return fmaf(a, own, b * theirs); };
    peak = highest, total = mix(total, other.total);
#pragma unroll
    for (int strip = 0; strip < OWN_STRIPS; ++strip) {
      const float4 a = sums[strip], b = other.sums[strip];
      sums[strip] = {mix(a.x, b.x), mix(a.y, b.y), mix(a.z, b.z), mix(a.w, b.w)};
    }
  }

  template <class Load> static DEVICE Merged read(const float4* record, Load load) {
    const float4 last = load(record + RECORD - 1);
    Merged merged = {last.x, last.y};
#pragma unroll
    for (int strip = 0; strip < OWN_STRIPS; ++strip) merged.sums[strip] = load(record + strip * 8 + threadIdx.x % 8);
    return merged;
  }

  DEVICE void write(float4* record) const {
    if (threadIdx.x % 8 == 0) record[RECORD - 1] = {peak, total};
#pragma unroll
    for (int strip = 0; strip < OWN_STRIPS; ++strip) record[strip * 8 + threadIdx.x % 8] = sums[strip];
  }
};

DEVICE Merged merge_warps(const RunningSoftmax& softmax) {
  float4* records = reinterpret_cast<float4*>(dynamic_shared());
  const int warp = threadIdx.x / 32, r = threadIdx.x % 32 / 4, c = threadIdx.x % 4;
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    float4* record = records + (warp * TILE + 8 * side + r) * RECORD;
    float total = softmax.total[side];
    total += __shfl_xor_sync(ALL_LANES, total, 1);
    total += __shfl_xor_sync(ALL_LANES, total, 2);
    if (c == 0) record[RECORD - 1] = {softmax.peak[side], total};
#pragma unroll
    for (int i = 0; i < OWN_STRIPS * 2; ++i) {
      const auto& sums = softmax.sums[i / 2];
      const int e = 2 * side + i % 2;
      record[i / 2 * 8 + 2 * c + i % 2] = {sums[0][e], sums[1][e], sums[2][e], sums[3][e]};
    }
  }
  __syncthreads();
  Merged merged;
#pragma unroll 1
  for (int from = 0; from < WARPS; ++from)
    merged.add(Merged::read(records + (from * TILE + threadIdx.x / 8) * RECORD, [](const float4* at) { return *at; }));
  __syncthreads();
  return merged;
}

// A query sees the path of `row`, from position `first` on.
struct Sight {
  Row row;
  int first;
};

DEVICE Sight sight_of(const AttentionArguments& args, int index) {
  const Step& step = *args.heads.step;
  if (index >= step.rows) return {{nullptr, nullptr, nullptr, 0, -1}, 0};
  const Row& own = step.row(index);
  return {args.bidirectional ? step.row(own.last) : own, args.window ? own.position - args.window + 1 : 0};
}

// Queries share a pass over a tile if they see the same keys in it. So a tile of tree nodes is gathered for each path.
DEVICE void attend_to_tile(const AttentionArguments& args, RunningSoftmax& softmax, const Query (&queries)[2],
                           const Sight (&sights)[TILE], int start) {
  const Row& own = sights[threadIdx.x % TILE].row;
  const bool in_window = sights[threadIdx.x % TILE].first < start + TILE;
  const bool sees_tile = start <= own.position && (in_window || start < args.sinks);
  for (unsigned waiting = __ballot_sync(ALL_LANES, sees_tile) & 0xffff; waiting;) {
    const Row& leader = sights[__ffs(waiting) - 1].row;
    const bool on_same_path = own.slot == leader.slot || min(own.trunk, leader.trunk) >= start + TILE;
    const unsigned members = waiting & __ballot_sync(ALL_LANES, own.cache == leader.cache && on_same_path);
    softmax.add_tile(queries, members, {args.heads, leader, start}, args.sinks, args.scale, args.cap);
    waiting &= ~members;
  }
}

KERNEL(attention, AttentionArguments, 32 * WARPS) {
  let_next_kernel_start();
  const Heads& heads = args.heads;
  const int group = heads.query_heads / heads.key_heads, row_count = heads.step->rows;
  auto row_of = [&](int query) { return int(blockIdx.x * TILE + query) / group; };
  auto head_of = [&](int query) { return int(blockIdx.y / SECTIONS * group + (blockIdx.x * TILE + query) % group); };
  if (row_of(0) >= row_count) return;

  __shared__ Sight sights[TILE];
  if (threadIdx.x < TILE) sights[threadIdx.x] = sight_of(args, row_of(threadIdx.x));
  __syncthreads();
  int last = 0;
  for (const Sight& sight : sights) last = max(last, sight.row.position);
  const int parts = min(args.parts, last / (WARPS * TILE) + 1);
  if (blockIdx.z >= parts) return;

  Query queries[2];
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int query = 8 * side + threadIdx.x % 32 / 4, index = row_of(query) * heads.query_heads + head_of(query);
    const uint4* vector = reinterpret_cast<const uint4*>(heads.queries) + index * STRIPS * 4 + threadIdx.x % 4;
    queries[side] = {row_of(query) < row_count ? vector : nullptr, sights[query].first, sights[query].row.position};
  }
  wait_for_previous_kernel();

  const int query = threadIdx.x / 8;
  const bool is_live = row_of(query) < row_count, is_spread = gridDim.z > 1 && parts > 1;
  auto record_of = [&](int part) {
    return args.records + (((blockIdx.x * gridDim.y + blockIdx.y) * args.parts + part) * TILE + query) * RECORD;
  };
  // In shared memory, since registers are short.
  Merged& so_far = reinterpret_cast<Merged*>(dynamic_shared() + WARPS * TILE * RECORD)[threadIdx.x];
  so_far = {};
  for (int part = blockIdx.z; part < parts; part += gridDim.z) {
    RunningSoftmax softmax;
    for (int start = (part * WARPS + threadIdx.x / 32) * TILE; start <= last; start += args.parts * WARPS * TILE)
      attend_to_tile(args, softmax, queries, sights, start);
    const Merged merged = merge_warps(softmax);
    if (!is_spread) so_far.add(merged);
    else if (is_live) merged.write(record_of(part));
  }
  if (is_spread && !arrives_last(args.arrivals + blockIdx.x * gridDim.y + blockIdx.y, parts)) return;
  if (!is_live) return;
  Merged result = so_far;
  if (is_spread) {
#pragma unroll 4
    for (int part = 0; part < parts; ++part)
      result.add(Merged::read(record_of(part), [](const float4* at) { return __ldcg(at); }));
  }

  const float inverse = 1 / result.total;
#pragma unroll
  for (int strip = 0; strip < OWN_STRIPS; ++strip) {
    const int dimension = (blockIdx.y % SECTIONS * OWN_STRIPS + strip) * STRIP + threadIdx.x % 8 * 4;
    const float sums[4] = {result.sums[strip].x, result.sums[strip].y, result.sums[strip].z, result.sums[strip].w};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (dimension < heads.size)
        args.output.put(row_of(query), head_of(query) * heads.size + dimension + i, sums[i] * inverse);
  }
}
