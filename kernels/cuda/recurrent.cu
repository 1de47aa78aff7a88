// Recurrent layers over a tree. Each keeps a state after the kept text, and a log of the provisional rows.
// A step first replays the records that were accepted, and a chain too long for the log goes straight into the state.
// blockIdx.z deals out the step's segments.
#include "block.cuh"
#include "followers.cuh"
#include "step.cuh"

constexpr int COLUMNS = 32, RECURRENT_THREADS = 256, WIDEST_KEY = 128;

struct Source {
  const float* floats;
  int stride;  // 0 for a constant

  DEVICE float at(int row, int column) const { return floats[size_t(row) * stride + column]; }
};

// A layer's place in each sequence's memory, in floats.
struct StatePlace {
  const Step* step;
  size_t state_start, log_start, log_stride;
};

// One sequence's rows. A set of provisional rows is a word with a bit for each.
struct Segment {
  float *state, *log;
  size_t log_stride;
  int first, rows, earlier;
  unsigned pending;
  const int* ancestors;  // of each of its rows

  DEVICE bool is_final() const { return rows > LOG_ROWS; }
  DEVICE float* record(int node) const { return log + node * log_stride; }
};

template <class Visit> DEVICE void for_own_segments(const StatePlace& place, Visit visit) {
  const Step& step = *place.step;
  for (int first = 0, index = 0; first < step.rows; first = step.row(first).last + 1, ++index) {
    if (index % gridDim.z != blockIdx.z) continue;
    const Row& row = step.row(first);
    const int* history = step.word(row.history);
    float* memory = reinterpret_cast<float*>(row.cache);
    visit(Segment{memory + place.state_start, memory + place.log_start, place.log_stride, first, row.last + 1 - first,
                  history[0], unsigned(history[1]), history + 2});
  }
}

DEVICE int take_first(unsigned& rows) {
  const int first = __ffs(rows) - 1;
  rows &= rows - 1;
  return first;
}

DEVICE int take_last(unsigned& rows) {
  const int last = 31 - __clz(rows);
  rows ^= 1u << last;
  return last;
}

struct ConvolutionArguments {
  StatePlace place;
  Source x;
  const float* weight;
  Results results;
  int taps;
};

// A block has COLUMNS channels, and its warps share out the rows. Weights and the tail start at the latest row.
KERNEL(convolution, ConvolutionArguments, RECURRENT_THREADS) {
  __shared__ float tail[MOST_TAPS][COLUMNS];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, width = args.results.output.width;
  const int channel = blockIdx.x * COLUMNS + lane;
  const bool has_tail_row = channel < width && warp < args.taps - 1;
  float weights[MOST_TAPS];
#pragma unroll
  for (int tap = 0; tap < MOST_TAPS; ++tap)
    weights[tap] = channel < width && tap < args.taps ? args.weight[tap * width + channel] : 0;
  follow_previous_kernel();

  for_own_segments(args.place, [&](const Segment& segment) {
    if (has_tail_row) {
      unsigned left = segment.pending;
      int back = warp;
      for (; back && left; --back) take_last(left);
      tail[warp][lane] = left ? segment.record(take_last(left))[channel] : segment.state[back * width + channel];
    }
    __syncthreads();  // the old tail and the old records have been read
    if (has_tail_row && (segment.is_final() || segment.pending))
      segment.state[warp * width + channel] =
          segment.is_final() ? args.x.at(segment.first + segment.rows - 1 - warp, channel) : tail[warp][lane];

    for (int r = warp; r < segment.rows && channel < width; r += RECURRENT_THREADS / 32) {
      const float own = args.x.at(segment.first + r, channel);
      unsigned left = segment.is_final() ? 0 : segment.ancestors[r];
      float sum = own * weights[0];
      int beyond = 0;
#pragma unroll
      for (int tap = 1; tap < MOST_TAPS; ++tap) {
        if (tap >= args.taps) break;
        const int node = segment.is_final() ? r - tap : left ? take_last(left) : -1;
        const float x = node < 0                 ? tail[beyond++][lane]
                        : node < segment.earlier ? segment.record(node)[channel]
                                                 : args.x.at(segment.first + node - segment.earlier, channel);
        sum = fmaf(x, weights[tap], sum);
      }
      args.results.put(segment.first + r, channel, sum);
      if (!segment.is_final()) segment.record(segment.earlier + r)[channel] = own;
    }
    __syncthreads();  // the tail's memory
  });
}

// A state is [head][value size][key size]. A record is each key head's key, each head's update, and each head's decay.
struct ScanArguments {
  StatePlace place;
  Source queries, keys, values, steps, strengths_or_skip, bias, rates;
  Results results;
  int* arrivals;  // [blockIdx.z][key head]
  int heads, members, key_size, value_size, is_delta;
  float least_step, most_step;
};

// Eight lanes hold one column of a state, so a product with a key needs only shuffles.
constexpr int PARTS = RECURRENT_THREADS / COLUMNS, HELD = WIDEST_KEY / PARTS;

// Up to LOG_ROWS tokens, by their number among the provisional rows. Keys and queries are zero up to WIDEST_KEY.
struct Tokens {
  alignas(16) float keys[LOG_ROWS][WIDEST_KEY];
  alignas(16) float queries[LOG_ROWS][WIDEST_KEY];
  float values[LOG_ROWS][COLUMNS], updates[LOG_ROWS][COLUMNS];  // a value makes way for the token's output
  float decays[LOG_ROWS], strengths[LOG_ROWS], overlaps[LOG_ROWS];
};

// A thread's share of a column: four floats from each 32.
struct Column {
  float x[HELD];

  static DEVICE Column load(const float* from, int size) {
    Column column;
#pragma unroll
    for (int i = 0; i < HELD; i += 4) {
      const int at = i * PARTS + threadIdx.x % PARTS * 4;
      const float4 four = at < size ? *reinterpret_cast<const float4*>(from + at) : float4{};
      column.x[i] = four.x, column.x[i + 1] = four.y, column.x[i + 2] = four.z, column.x[i + 3] = four.w;
    }
    return column;
  }

  DEVICE void store(float* to, int size) const {
#pragma unroll
    for (int i = 0; i < HELD; i += 4) {
      const int at = i * PARTS + threadIdx.x % PARTS * 4;
      if (at < size) *reinterpret_cast<float4*>(to + at) = {x[i], x[i + 1], x[i + 2], x[i + 3]};
    }
  }

  DEVICE float dot(const Column& other) const {
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < HELD; ++i) sums[i % 2] = fmaf(x[i], other.x[i], sums[i % 2]);
    float sum = sums[0] + sums[1];
#pragma unroll
    for (int distance = PARTS / 2; distance; distance /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    return sum;
  }

  // Every token changes a state by this alone, whether in a prompt, a tree or a replay, which keeps the bits.
  DEVICE void advance(float decay, const Column& key, float update) {
#pragma unroll
    for (int i = 0; i < HELD; ++i) x[i] = fmaf(key.x[i], update, decay * x[i]);
  }

  DEVICE void replay(const Tokens& tokens, unsigned nodes) {
    while (nodes) {
      const int node = take_first(nodes);
      advance(tokens.decays[node], load(tokens.keys[node], WIDEST_KEY), for_column(tokens.updates[node]));
    }
  }

  // Only a column's first lane touches its value in shared memory, so no barrier is needed.
  static DEVICE float for_column(const float (&row)[COLUMNS]) {
    const float value = threadIdx.x % PARTS ? 0.0f : row[threadIdx.x / PARTS];
    return __shfl_sync(ALL_LANES, value, threadIdx.x % 32 / PARTS * PARTS);
  }
};

// A warp's copy of a row's key or query. DeltaNet normalises it, and divides its squared length by `shrink`.
DEVICE void read_head(float (&x)[WIDEST_KEY / 32], const ScanArguments& args, Source source, int row, float shrink) {
  float squares = 0;
#pragma unroll
  for (int i = 0; i < WIDEST_KEY / 32; ++i) {
    const int at = 32 * i + threadIdx.x % 32;
    x[i] = at < args.key_size ? source.at(row, blockIdx.y / args.members * args.key_size + at) : 0;
    squares = fmaf(x[i], x[i], squares);
  }
  const float factor = args.is_delta ? 1 / sqrtf((warp_sum(squares) + 1e-6f) * shrink) : 1;
  for (float& value : x) value *= factor;
}

DEVICE float step_size(const ScanArguments& args, int row, int head) {
  const float biased = args.steps.at(row, head) + args.bias.at(0, head);
  const float step = biased > 20 ? biased : log1pf(expf(biased));
  if (args.is_delta) return step;
  return step < args.least_step ? args.least_step : step > args.most_step ? args.most_step : step;
}

DEVICE float decay_of(const ScanArguments& args, int row, int head) {
  return expf(step_size(args, row, head) * args.rates.at(0, head));
}

DEVICE int updates_start(const ScanArguments& args) { return args.heads / args.members * args.key_size; }
DEVICE int decays_start(const ScanArguments& args) { return updates_start(args) + args.heads * args.value_size; }

// The lane's column among all heads' values, or -1.
DEVICE int own_value(const ScanArguments& args) {
  const int column = blockIdx.x * COLUMNS + threadIdx.x % 32;
  return column < args.value_size ? int(blockIdx.y) * args.value_size + column : -1;
}

// Both of these give each warp a token at a time.
DEVICE void fetch_records(Tokens& tokens, const ScanArguments& args, const Segment& segment, unsigned nodes) {
  const int lane = threadIdx.x % 32, value = own_value(args);
  for (int node = threadIdx.x / 32; node < LOG_ROWS; node += RECURRENT_THREADS / 32) {
    if (!(nodes >> node & 1)) continue;
    const float* record = segment.record(node);
    for (int at = lane; at < WIDEST_KEY; at += 32)
      tokens.keys[node][at] = at < args.key_size ? record[blockIdx.y / args.members * args.key_size + at] : 0;
    tokens.updates[node][lane] = value < 0 ? 0 : record[updates_start(args) + value];
    if (lane == 0) tokens.decays[node] = record[decays_start(args) + blockIdx.y];
  }
}

DEVICE void fetch_rows(Tokens& tokens, const ScanArguments& args, int first_row, int first_node, int count) {
  const int lane = threadIdx.x % 32, value = own_value(args);
  for (int index = threadIdx.x / 32; index < count; index += RECURRENT_THREADS / 32) {
    const int row = first_row + index, node = first_node + index;
    float key[WIDEST_KEY / 32], query[WIDEST_KEY / 32], overlap = 0;
    read_head(key, args, args.keys, row, 1);
    read_head(query, args, args.queries, row, args.key_size);
#pragma unroll
    for (int i = 0; i < WIDEST_KEY / 32; ++i) {
      tokens.keys[node][32 * i + lane] = key[i], tokens.queries[node][32 * i + lane] = query[i];
      overlap = fmaf(key[i], query[i], overlap);
    }
    overlap = warp_sum(overlap);
    tokens.values[node][lane] = value < 0 ? 0 : args.values.at(row, value);
    if (lane) continue;
    tokens.overlaps[node] = overlap, tokens.decays[node] = decay_of(args, row, blockIdx.y);
    tokens.strengths[node] = args.is_delta ? 1 / (1 + expf(-args.strengths_or_skip.at(row, blockIdx.y)))
                                           : step_size(args, row, blockIdx.y);
  }
}

// Turns a token's value into its output, and takes the column from the state after its parent to that after it.
DEVICE void take_token(Column& column, Tokens& tokens, int node, bool is_delta, float skip) {
  const Column key = Column::load(tokens.keys[node], WIDEST_KEY);
  const float decay = tokens.decays[node], value = Column::for_column(tokens.values[node]);
  const float read = column.dot(Column::load(tokens.queries[node], WIDEST_KEY));
  const float update = (is_delta ? fmaf(-decay, column.dot(key), value) : value) * tokens.strengths[node];
  if (threadIdx.x % PARTS == 0) {
    tokens.updates[node][threadIdx.x / PARTS] = update;
    tokens.values[node][threadIdx.x / PARTS] = fmaf(value, skip, fmaf(update, tokens.overlaps[node], decay * read));
  }
  column.advance(decay, key, update);
}

// Several blocks read each old key and decay, so the last of them to finish writes the new ones.
DEVICE void log_keys(const ScanArguments& args, const Segment& segment) {
  const int lane = threadIdx.x % 32, key_head = blockIdx.y / args.members;
  for (int r = threadIdx.x / 32; r < segment.rows && !segment.is_final(); r += RECURRENT_THREADS / 32) {
    float key[WIDEST_KEY / 32];
    float* record = segment.record(segment.earlier + r);
    read_head(key, args, args.keys, segment.first + r, 1);
#pragma unroll
    for (int i = 0; i < WIDEST_KEY / 32; ++i)
      if (32 * i + lane < args.key_size) record[key_head * args.key_size + 32 * i + lane] = key[i];
    for (int head = key_head * args.members + lane; head < (key_head + 1) * args.members; head += 32)
      record[decays_start(args) + head] = decay_of(args, segment.first + r, head);
  }
}

// Gated DeltaNet and Mamba-2. A block has COLUMNS of a head's values, and blockIdx.y is the head. Its share of the
// state stays in registers. At a branch, it starts again from the kept state and replays the row's ancestors.
KERNEL_SHARING_SM(scan, ScanArguments, RECURRENT_THREADS, 2) {
  __shared__ Tokens tokens;
  const int own_column = blockIdx.x * COLUMNS + threadIdx.x / PARTS, value = own_value(args);
  const int size = own_column < args.value_size ? args.key_size : 0;
  const float skip = args.is_delta ? 0 : args.strengths_or_skip.at(0, blockIdx.y);
  follow_previous_kernel();

  for_own_segments(args.place, [&](const Segment& segment) {
    float* stored = segment.state + size_t(blockIdx.y * args.value_size + own_column) * args.key_size;
    Column kept = Column::load(stored, size);
    if (segment.pending || segment.earlier) {  // never both
      fetch_records(tokens, args, segment, segment.pending | (1u << segment.earlier) - 1);
      __syncthreads();
      kept.replay(tokens, segment.pending);
      if (segment.pending) kept.store(stored, size);
      __syncthreads();
    }
    Column column = kept;
    unsigned held = 0;  // the rows that `column` has taken
    for (int start = 0; start < segment.rows; start += LOG_ROWS) {
      const int count = min(segment.rows - start, int(LOG_ROWS));
      fetch_rows(tokens, args, segment.first + start, segment.earlier, count);
      __syncthreads();
      for (int r = 0; r < count; ++r) {
        if (!segment.is_final()) {
          const unsigned wanted = segment.ancestors[r];
          if (held & ~wanted) column = kept, held = 0;
          column.replay(tokens, wanted & ~held);
          held = wanted | 1u << segment.earlier + r;
        }
        take_token(column, tokens, segment.earlier + r, args.is_delta, skip);
      }
      __syncthreads();
      for (int r = threadIdx.x / 32; r < count && value >= 0; r += RECURRENT_THREADS / 32) {
        const int node = segment.earlier + r, lane = threadIdx.x % 32;
        args.results.put(segment.first + start + r, value, tokens.values[node][lane]);
        if (!segment.is_final()) segment.record(node)[updates_start(args) + value] = tokens.updates[node][lane];
      }
      __syncthreads();
    }
    if (segment.is_final()) column.store(stored, size);
  });

  int* arrivals = args.arrivals + blockIdx.z * args.heads + blockIdx.y / args.members;
  if (arrives_last(arrivals, gridDim.x * args.members))
    for_own_segments(args.place, [&](const Segment& segment) { log_keys(args, segment); });
}
