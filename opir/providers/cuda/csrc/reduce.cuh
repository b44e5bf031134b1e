// Reductions along a row. Their order depends on the layout alone, so a row's result never depends on the batch.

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

// Every thread of the team gets f over all their values. Zero must be neutral to f.
template <class L, class F, class V> INLINE V reduce_team(F f, V x) {
  x = reduce_lanes<L::THREADS < 32 ? L::THREADS : 32>(f, x);
  if constexpr (L::THREADS > 32) {
    constexpr int WARPS = L::THREADS / 32;
    __shared__ __align__(16) V partial[WARPS];
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = x;
    __syncthreads();
    V all[WARPS];
    UNROLL for (int warp = 0; warp < WARPS; warp++) all[warp] = partial[warp];
    UNROLL for (int distance = 1; distance < WARPS; distance *= 2) {
      UNROLL for (int warp = 0; warp + distance < WARPS; warp += 2 * distance) all[warp] = f(all[warp], all[warp + distance]);
    }
    x = all[0];
    __syncthreads();  // the next reduction writes `partial` again
  }
  return x;
}

// The sum over the row of a * b, in float. b is Values or a float.
template <class T, class L, class B> INLINE float row_dot(const Values<T, L>& a, B b) {
  const auto x = without_padding(a);
  if constexpr (!same<B, float>) b = without_padding(b);
  float sums[4];
  UNROLL for (int i = 0; i < L::COUNT; i++) sums[i % 4] = i < 4 ? x[i] * element(b, i) : fmaf(x[i], element(b, i), sums[i % 4]);
  return reduce_team<L>([](float p, float q) { return p + q; }, (sums[0] + sums[1]) + (sums[2] + sums[3]));
}

INLINE float row_sum(const auto& x) { return row_dot(x, 1.f); }
