// The recurrence skeleton. A block takes one head, and holds its state in registers: each thread has 4 neighbouring
// columns of some rows. With S the decayed state, the output is q @ S + (q . k) * delta, so that one pass over the
// state gives both of its sums.
//
// The shape S has: SIZE (of a query or a key), VALUE_SIZE, GROUP (the heads that share those), THREADS, TEAM (the threads
// that take the output through the stages), VECTOR, NORMALIZE and SIGMOID_BETA. It also has what convolution.cuh
// needs, and CLUSTER: with a convolution, the blocks that share a key are one cluster.

template <class S, class T, class B>
INLINE void recur(int heads, float scale, Strided<float, 4> state, Strided<T, 3> query, Strided<T, 3> key, Strided<T, 3> value,
                  auto g, Strided<B, 2> beta, auto a_log, auto dt_bias, auto conv_state, auto conv_weight, auto conv_bias,
                  const auto& stages) {
  // So many threads cover a row, and so many rows are covered at once.
  constexpr int ACROSS = S::VALUE_SIZE / 4, DOWN = S::THREADS / ACROSS < S::SIZE ? S::THREADS / ACROSS : S::SIZE;
  constexpr int ROWS = (S::SIZE + DOWN - 1) / DOWN;
  constexpr int CHANNELS = 2 * S::SIZE + S::VALUE_SIZE, OWN = (CHANNELS + S::THREADS - 1) / S::THREADS;
  __shared__ float inputs[CHANNELS];
  __shared__ __align__(16) float by_query[DOWN][S::VALUE_SIZE], by_key[DOWN][S::VALUE_SIZE], deltas[S::VALUE_SIZE], output[S::VALUE_SIZE];
  const float *q = inputs, *k = inputs + S::SIZE, *v = inputs + 2 * S::SIZE;
  let_next_kernel_start();

  const int batch = blockIdx.x / heads, head = blockIdx.x % heads, thread = threadIdx.x;
  const int column = thread % ACROSS * 4, first_row = thread / ACROSS;
  const auto has_row = [&](int i) { return first_row < DOWN && first_row + i * DOWN < S::SIZE; };
  float* const own_state = state(batch, head, first_row) + column;
  const long long row_step = DOWN * state.strides[2];

  Channel<S, T> channels[OWN];
  UNROLL for (int i = 0; i < OWN; i++) {
    // Spare threads repeat the last channel, and store nothing.
    const int at = min(thread + i * S::THREADS, CHANNELS - 1), part = min(at / S::SIZE, 2), within = at - part * S::SIZE;
    const int own_head = part == 2 ? head : head / S::GROUP;
    channels[i].x = part == 0 ? query(batch, own_head, within) : part == 1 ? key(batch, own_head, within) : value(batch, own_head, within);
    channels[i].number = part * (heads / S::GROUP) * S::SIZE + own_head * (part == 2 ? S::VALUE_SIZE : S::SIZE) + within;
    prefetch(conv_state, batch, channels[i].number), prefetch(conv_weight, channels[i].number), prefetch(conv_bias, channels[i].number);
  }
  UNROLL for (int i = 0; i < ROWS; i++) {
    if (has_row(i) && column % 32 == 0) prefetch_line(own_state + i * row_step);
  }
  prefetch(a_log, head), prefetch(dt_bias, head);
  const auto placed = stages.prefetch(blockIdx.x, thread < S::TEAM, thread < S::TEAM);
  wait_for_previous_kernel(own_state);

  UNROLL for (auto& channel : channels) channel.load(batch, conv_state, conv_weight, conv_bias);
  const auto given_g = scalar(g, batch, head);
  const auto given_beta = scalar(beta, batch, head);
  const auto rate = scalar(a_log, head);
  const auto shift = scalar(dt_bias, head);
  const auto loaded = placed.load();
  unsigned held[ROWS][4] = {};
  UNROLL for (int i = 0; i < ROWS; i++) {
    UNROLL for (int j = 0; j < 4 && has_row(i); j += S::VECTOR) read<4 * S::VECTOR>(held[i], 4 * j, own_state + i * row_step + j);
  }
  issue_loads();

  UNROLL for (int i = 0; i < OWN; i++) {
    if (thread + i * S::THREADS < CHANNELS) inputs[thread + i * S::THREADS] = channels[i].value();
  }
  float logarithm = given_g;
  if constexpr (!is_none<decltype(a_log)>) {
    const float x = logarithm + shift;
    logarithm = -expf(rate) * (x > 20.f ? x : log1pf(expf(x)));
  }
  const float decay = expf(logarithm), strength = S::SIGMOID_BETA ? Scalar<B>::nearest(sigmoid(given_beta)) : given_beta;
  __syncthreads();
  if constexpr (S::CLUSTER > 1) asm volatile("barrier.cluster.arrive.aligned;" ::: "memory");

  // Every warp finds the lengths for itself.
  const auto dot = [&](const float* a, const float* b) {
    float sum = 0.f;
    UNROLL for (int first = 0; first < S::SIZE; first += 32) {
      if (const int i = first + thread % 32; i < S::SIZE) sum = fmaf(a[i], b[i], sum);
    }
    return reduce_lanes<32>([](float x, float y) { return x + y; }, sum);
  };
  const float query_factor = S::NORMALIZE ? scale * rsqrtf(dot(q, q) + 1e-6f) : scale;
  const float key_factor = S::NORMALIZE ? rsqrtf(dot(k, k) + 1e-6f) : 1.f, overlap = dot(q, k) * key_factor;

  float decayed[ROWS][4], query_sums[4] = {}, key_sums[4] = {};
  UNROLL for (int i = 0; i < ROWS; i++) {
    UNROLL for (int j = 0; j < 4 && has_row(i); j++) {
      decayed[i][j] = __uint_as_float(held[i][j]) * decay;
      query_sums[j] = fmaf(decayed[i][j], q[first_row + i * DOWN], query_sums[j]);
      key_sums[j] = fmaf(decayed[i][j], k[first_row + i * DOWN], key_sums[j]);
    }
  }
  if (first_row < DOWN) {
    *(float4*)&by_query[first_row][column] = {query_sums[0], query_sums[1], query_sums[2], query_sums[3]};
    *(float4*)&by_key[first_row][column] = {key_sums[0], key_sums[1], key_sums[2], key_sums[3]};
  }
  __syncthreads();

  if (thread < S::VALUE_SIZE) {
    float recalled = 0.f, answer = 0.f;
    UNROLL for (int i = 0; i < DOWN; i++) recalled += by_key[i][thread], answer += by_query[i][thread];
    const float delta = (v[thread] - recalled * key_factor) * strength;
    deltas[thread] = delta, output[thread] = fmaf(overlap, delta, answer) * query_factor;
  }
  __syncthreads();

  const float4 four = *(const float4*)&deltas[column];
  const float delta[] = {four.x, four.y, four.z, four.w};
  UNROLL for (int i = 0; i < ROWS; i++) {
    if (!has_row(i)) continue;
    const float unit = k[first_row + i * DOWN] * key_factor;
    UNROLL for (int j = 0; j < 4; j++) held[i][j] = __float_as_uint(fmaf(unit, delta[j], decayed[i][j]));
    UNROLL for (int j = 0; j < 4; j += S::VECTOR) write<4 * S::VECTOR>(held[i], 4 * j, own_state + i * row_step + j);
  }
  if (thread < 32) {
    using L = Layout<S::VALUE_SIZE, S::TEAM, 1, 1>;
    loaded.compute(generate<L>([&](int i) { return L::column(i) < S::VALUE_SIZE ? output[L::column(i)] : 0.f; }));
  }

  // The group's first head writes the shared channels, once all of the group have read them.
  if constexpr (S::CLUSTER > 1) asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
  UNROLL for (int i = 0; i < OWN; i++) {
    const int at = thread + i * S::THREADS;
    if (at < CHANNELS && (at >= 2 * S::SIZE || head % S::GROUP == 0)) channels[i].remember(batch, conv_state);
  }
}
