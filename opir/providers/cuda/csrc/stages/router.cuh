// The stage of the router. One warp holds a token's logits.

// A number that orders as x does, with NaN above all. No float has the key 0, which stands for "not on offer".
INLINE unsigned key_of(float x) {
  const unsigned bits = x != x ? 0x7fffffffu : __float_as_uint(x);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

INLINE float value_of(unsigned key) { return __uint_as_float(key >> 31 ? key & 0x7fffffffu : ~key); }

template <int N> INLINE unsigned largest(const unsigned (&keys)[N]) {
  unsigned chains[2] = {};
  UNROLL for (int i = 0; i < N; i++) chains[i % 2] = max(chains[i % 2], keys[i]);
  return __reduce_max_sync(~0u, max(chains[0], chains[1]));
}

// Takes the warp's largest key off offer, and returns it with its column. Among equals it is the first.
template <class L> INLINE Pair<unsigned, int> take_largest(unsigned (&keys)[L::COUNT]) {
  const unsigned best = largest(keys);
  unsigned first = L::TILE;
  UNROLL for (int i = L::COUNT - 1; i >= 0; i--) first = keys[i] == best ? L::column(i) : first;
  first = __reduce_min_sync(~0u, first);
  UNROLL for (int i = 0; i < L::COUNT; i++) keys[i] = L::column(i) == first ? 0 : keys[i];
  return {best, (int)first};
}

// Lane j gets the j-th largest key and its column. With SHORT, only a key's upper half counts. The lower one then holds
// its column, so that all keys differ, and subtracting the last one taken wraps the smaller ones round to the top.
template <class L, int K, bool SHORT> INLINE Pair<unsigned, int> top(unsigned (&keys)[L::COUNT]) {
  Pair<unsigned, int> own = {};
  if constexpr (SHORT) {
    unsigned last = 0, below[L::COUNT];
    UNROLL for (int i = 0; i < L::COUNT; i++) keys[i] = keys[i] ? keys[i] & 0xffff0000u | 0xffff - L::column(i) : 0;
    UNROLL for (int j = 0; j < K; j++) {
      UNROLL for (int i = 0; i < L::COUNT; i++) below[i] = keys[i] - last;
      last += largest(below);
      if (threadIdx.x % 32 == j) own = {last & 0xffff0000u | (last >> 31 ? 0 : 0xffff), (int)(~last & 0xffff)};
    }
  } else {
    UNROLL for (int j = 0; j < K; j++) {
      const auto next = take_largest<L>(keys);
      if (threadIdx.x % 32 == j) own = next;
    }
  }
  return own;
}

// Gives the experts outside the best groups the key `masked`.
template <class L, int GROUPS, int KEPT, int SCORED> INLINE void close_groups(unsigned (&keys)[L::COUNT], unsigned masked) {
  constexpr int SIZE = L::WIDTH / GROUPS;
  unsigned merits[GROUPS], own = 0, ahead = 0;
  UNROLL for (int group = 0; group < GROUPS; group++) {
    unsigned members[L::COUNT];
    UNROLL for (int i = 0; i < L::COUNT; i++) members[i] = L::column(i) / SIZE == group ? keys[i] : 0;
    float merit = 0.f;
    UNROLL for (int n = 1; n < SCORED; n++) merit += value_of(take_largest<L>(members).first);
    merits[group] = key_of(merit + value_of(largest(members)));
    if (threadIdx.x % 32 == group) own = merits[group];
  }
  UNROLL for (int group = 0; group < GROUPS; group++) {
    ahead += merits[group] > own || (merits[group] == own && group < threadIdx.x % 32);
  }
  const unsigned open = __ballot_sync(~0u, ahead < KEPT);
  UNROLL for (int i = 0; i < L::COUNT; i++) {
    if (keys[i] && !(open >> L::column(i) / SIZE % 32 & 1)) keys[i] = masked;
  }
}

template <class T, class L>
INLINE auto route(const Values<T, L>& logits, auto k, auto bias, auto is_sigmoid, auto renormalise, auto groups,
                  auto top_groups, auto group_score, float epsilon, float scale, float masked) {
  constexpr int K = k.value;
  // Scores rise with the logits, so those can be chosen from while the scores are still being worked out.
  constexpr bool BY_LOGITS = is_none<decltype(bias)> && groups.value == 1;
  const auto real = [](int i) { return L::FULL || L::column(i) < L::WIDTH; };
  const auto add = [](float a, float b) { return a + b; };

  unsigned keys[L::COUNT];
  UNROLL for (int i = 0; i < L::COUNT; i++) keys[i] = real(i) ? key_of(logits[i]) : 0;
  const float highest = value_of(largest(keys));
  const auto power = [=](float x) { return power_of_two((x - highest) * 1.4426950408889634f); };
  float denominator = 0.f;
  if constexpr (!is_sigmoid.value) {
    UNROLL for (int i = 0; i < L::COUNT; i++) denominator += real(i) ? power(logits[i]) : 0.f;
    denominator = reduce_lanes<32>(add, denominator);
  }
  const auto score = [=](float x) { return is_sigmoid.value ? sigmoid(x) : __fdividef(power(x), denominator); };

  if constexpr (!BY_LOGITS) {
    UNROLL for (int i = 0; i < L::COUNT; i++) {
      if constexpr (is_none<decltype(bias)>) keys[i] = real(i) ? key_of(score(logits[i])) : 0;
      else keys[i] = real(i) ? key_of(score(logits[i]) + bias[i]) : 0;
    }
  }
  if constexpr (groups.value > 1) close_groups<L, groups.value, top_groups.value, group_score.value>(keys, key_of(masked));
  const auto [key, column] = top<L, K, BY_LOGITS && same<T, bf16>>(keys);

  float logit = value_of(key);
  if constexpr (!BY_LOGITS) {
    UNROLL for (int i = 0; i < L::COUNT; i++) {
      const float held = __shfl_sync(~0u, logits[i], column / 8 % 32);
      if (L::step(i) == (column & ~0xf8)) logit = held;
    }
  }
  float weight = threadIdx.x % 32 < K ? score(logit) : 0.f;
  if constexpr (renormalise.value) weight /= reduce_lanes<K <= 4 ? 4 : K <= 8 ? 8 : 32>(add, weight) + epsilon;
  return results(PerLane<float, K>{weight * scale}, PerLane<int, K>{column});
}
