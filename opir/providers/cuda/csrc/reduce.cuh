// Reductions along a row. A sum's order depends on the width alone: within each run of 8 columns, then over
// each 32 runs, then over those. So neither the batch nor the stages around can change a row's result.

// x with zeros in the columns past the end of the row.
template <class T, class L> INLINE Values<T, L> without_padding(Values<T, L> x) {
  static_assert(L::TILES == 1, "this stage reduces over the row, so its op must declare Rowwise(span=None)");
  UNROLL for (int i = 0; i < L::COUNT; i++) {
    if (L::step(i) + 8 * (L::THREADS - 1) < L::WIDTH) continue;
    const unsigned bits = ~0u >> (32 - 8 * sizeof(T)) << (8 * sizeof(T) * (i % x.PER_WORD));
    if (L::column(L::WIDTH % 8 ? i : i & ~7) >= L::WIDTH) x.words[i / x.PER_WORD] &= ~bits;
  }
  return x;
}

// Every lane gets the result for its run of LANES lanes.
template <int LANES, class F, class V> INLINE V reduce_lanes(F f, V x) {
  UNROLL for (int distance = LANES / 2; distance; distance /= 2) x = f(x, __shfl_xor_sync(~0u, x, distance));
  return x;
}

// Every thread of the team gets f over all their N values, one for each run or one for all. Zero must be neutral.
// The block must pass a barrier before it calls the same reduction again.
template <class L, class F, class V, int N> INLINE V reduce_team(F f, V (&x)[N]) {
  if constexpr (N * L::THREADS <= 32) {
    return reduce_lanes<L::THREADS>(f, x[0]);
  } else {
    constexpr int WARPS = L::THREADS / 32, FILLED = (L::WIDTH + 255) / 256;
    constexpr int PARTS = N * WARPS < FILLED ? N * WARPS : FILLED;
    __shared__ __align__(16) V partial[N * WARPS];
    const int lane = threadIdx.x % 32;
    UNROLL for (int n = 0; n < N; n += 2) {
      // After the first step, each half of the warp carries on with one of two values, in the order it would have alone.
      const bool second = n + 1 < N && lane >= 16;
      const V other = x[n + 1 < N ? n + 1 : n];
      const V paired = f(second ? other : x[n], __shfl_xor_sync(~0u, second ? x[n] : other, 16));
      const V total = reduce_lanes<16>(f, paired);
      if (lane == 16 * second) partial[(n + second) * WARPS + threadIdx.x / 32] = total;
    }
    __syncthreads();
    // Each thread adds up a few parts sooner than a warp shuffles them.
    constexpr bool ALONE = PARTS <= 32;
    constexpr int OWN = ALONE ? PARTS : (PARTS + 31) / 32;
    V own[OWN];
    UNROLL for (int i = 0; i < OWN; i++) own[i] = ALONE ? partial[i] : 32 * i + lane < PARTS ? partial[32 * i + lane] : 0;
    UNROLL for (int distance = 1; distance < OWN; distance *= 2) {
      UNROLL for (int i = 0; i + distance < OWN; i += 2 * distance) own[i] = f(own[i], own[i + distance]);
    }
    return reduce_lanes<ALONE ? 1 : 32>(f, own[0]);
  }
}

// The sum over the row of a * b, in float, where b is Values or a float. For a stage's only reduction.
template <class T, class L, class B> INLINE float only_row_dot(const Values<T, L>& a, B b) {
  const auto x = without_padding(a);
  if constexpr (!same<B, float>) b = without_padding(b);
  float sums[L::CHUNKS];
  UNROLL for (int run = 0; run < L::CHUNKS; run++) {
    float halves[2] = {};
    UNROLL for (int i = 8 * run; i < 8 * run + 8; i++) halves[i % 2] = fmaf(x[i], element(b, i), halves[i % 2]);
    sums[run] = halves[0] + halves[1];
  }
  return reduce_team<L>([](float p, float q) { return p + q; }, sums);
}

// A row that needs more than one warp is reduced through shared memory, which the next reduction uses again.
template <class T, class L> INLINE void between_reductions(const Values<T, L>&) {
  if constexpr (L::CHUNKS * L::THREADS > 32) __syncthreads();
}

INLINE float row_sum(const auto& x) {
  const float sum = only_row_dot(x, 1.f);
  between_reductions(x);
  return sum;
}
