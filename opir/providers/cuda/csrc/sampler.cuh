// The sampling skeleton. A cluster holds one row's scores in registers, ITEMS to a thread. Nothing is sorted: top-k and
// top-p each come down to a threshold, which a bisection finds. The shape S has WIDTH, THREADS, CLUSTER and ITEMS.

#define INFINITY __uint_as_float(0x7f800000)

struct Settings { int top_k; float penalty, inverse_penalty, inverse_temperature, top_p, min_p; };

// What the cluster adds up, and finds the least and the greatest of, in one exchange.
struct __align__(16) Tally {
  float sum = 0.f, least = INFINITY, greatest = -INFINITY;
  INLINE void add(float s, float l, float g) { sum += s, least = fminf(least, l), greatest = fmaxf(greatest, g); }
  INLINE void over_the_warp() {
    UNROLL for (int d = 16; d; d /= 2) {
      add(__shfl_xor_sync(~0u, sum, d), __shfl_xor_sync(~0u, least, d), __shfl_xor_sync(~0u, greatest, d));
    }
  }
};

// Every thread gets the cluster's total, summed in one order. Exchanges take turns at two buffers, so that one barrier does.
template <class S> struct Exchange {
  static constexpr int WARPS = S::THREADS / 32, COUNT = WARPS * S::CLUSTER;
  float4 (&buffers)[2][COUNT];
  int turn = 0;

  INLINE Tally operator()(Tally own) {
    const int lane = threadIdx.x % 32;
    own.over_the_warp();
    if (lane < S::CLUSTER) {
      unsigned to = __cvta_generic_to_shared(&buffers[turn][blockIdx.x % S::CLUSTER * WARPS + threadIdx.x / 32]);
      asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(to) : "r"(lane));
      asm volatile("st.shared::cluster.v4.f32 [%0], {%1, %2, %3, %3};" ::"r"(to), "f"(own.sum), "f"(own.least), "f"(own.greatest) : "memory");
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
    Tally all;
    UNROLL for (int i = 0; i < COUNT; i += 32) {
      const float4 other = buffers[turn][i + lane];
      all.add(other.x, other.y, other.z);
    }
    all.over_the_warp();
    turn ^= 1;
    return all;
  }
};

// The largest score such that the weights of it and all above it reach `wanted`. It lies between `low` and `high`,
// which are scores. Each round halves the range, and then narrows it to the scores within.
template <int ITEMS>
INLINE float threshold(const float (&scores)[ITEMS], float low, float high, float wanted, const auto& weight, auto& exchange) {
  while (low < high) {
    const float half = 0.5f * low + 0.5f * high, middle = half > low && half < high ? half : high;
    Tally own;
    UNROLL for (const float score : scores) {
      if (score >= middle) own.sum += weight(score), own.least = fminf(own.least, score);
      else own.greatest = fmaxf(own.greatest, score);
    }
    const Tally all = exchange(own);
    if (all.sum == wanted) return all.least;
    if (all.sum > wanted) low = all.least;
    else high = all.greatest;
  }
  return low;
}

template <class S> INLINE void draw(Settings settings, auto logits, auto noise, auto seen, Strided<long long, 1> tokens) {
  __shared__ float4 buffers[2][Exchange<S>::COUNT];
  Exchange<S> exchange = {buffers};
  let_next_kernel_start();
  const int row = blockIdx.x / S::CLUSTER, first = blockIdx.x % S::CLUSTER * S::THREADS + threadIdx.x;
  const auto column = [=](int i) { return first + i * S::CLUSTER * S::THREADS; };
  // No block may write to another that has not started.
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
  wait_for_previous_kernel(logits(row, first));

  float scores[S::ITEMS];
  UNROLL for (int i = 0; i < S::ITEMS; i++) scores[i] = scalar(logits, row, min(column(i), S::WIDTH - 1));
  Tally own;
  UNROLL for (int i = 0; i < S::ITEMS; i++) {
    float& score = scores[i];
    if constexpr (!is_none<decltype(seen)>) {
      if (*seen(row, min(column(i), S::WIDTH - 1))) score *= score < 0.f ? settings.penalty : settings.inverse_penalty;
    }
    score = column(i) < S::WIDTH ? score * settings.inverse_temperature : -INFINITY;
    own.add(!(score < INFINITY), score > -INFINITY ? score : INFINITY, score);
  }
  const Tally range = exchange(own);
  const float highest = range.greatest;
  const bool writes = blockIdx.x % S::CLUSTER == 0 && threadIdx.x == 0;
  if (range.sum > 0.f || highest == -INFINITY) {
    if (writes) *tokens(row) = -1;
    return;
  }

  float floor = range.least;
  const auto share = [=](float score) { return power_of_two((score - highest) * 1.4426950408889634f); };
  if (settings.top_k) floor = threshold(scores, floor, highest, settings.top_k, [](float) { return 1.f; }, exchange);
  if (settings.top_p < 1.f) {
    Tally mass;
    UNROLL for (const float score : scores) mass.sum += score >= floor ? share(score) : 0.f;
    floor = threshold(scores, floor, highest, settings.top_p * exchange(mass).sum, share, exchange);
  }

  // The noise is loaded in one go, and only for the tokens that stay.
  float best = -1.f, token = INFINITY;
  constexpr int AT_ONCE = 16;
  UNROLL for (int start = 0; start < S::ITEMS; start += AT_ONCE) {
    float drawn[AT_ONCE];
    UNROLL for (int i = start; i < start + AT_ONCE && i < S::ITEMS; i++) {
      if (!(scores[i] >= floor && share(scores[i]) >= settings.min_p)) scores[i] = -INFINITY;
      drawn[i - start] = scores[i] > -INFINITY ? (float)scalar(noise, row, column(i)) : 1.f;
    }
    UNROLL for (int i = start; i < start + AT_ONCE && i < S::ITEMS; i++) {
      const float odds = scores[i] > -INFINITY ? share(scores[i]) / drawn[i - start] : -1.f;
      if (odds > best) best = odds, token = column(i);
    }
  }
  const float winning = exchange({0.f, INFINITY, best}).greatest;
  const float winner = exchange({0.f, best == winning ? token : INFINITY}).least;
  if (writes) *tokens(row) = winner < INFINITY ? (long long)winner : -1;
}
