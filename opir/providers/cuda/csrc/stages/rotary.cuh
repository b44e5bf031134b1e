// Stages of the rotary embeddings. A head lies within one warp, 8 columns to a thread.

// rotate_half: each column's partner among the first SIZE, negated for the first of a pair.
template <int SIZE, bool NEOX, class T, class L> INLINE Values<T, L> partners(Values<T, L> x) {
  constexpr int HALF = SIZE / 2;
  const int lane = threadIdx.x % 32;
  if constexpr (!NEOX) {
    return to<T>(generate<L>([&](int i) { return i % 2 ? x[i - 1] : -x[i + 1]; }));
  } else if constexpr (HALF % 8 == 0) {
    const bool first = L::column(0) < HALF;
    const unsigned signs = !first ? 0 : sizeof(T) == 4 ? 0x80000000u : 0x80008000u;
    UNROLL for (unsigned& word : x.words) word = __shfl_sync(~0u, word, lane + (first ? HALF / 8 : -HALF / 8)) ^ signs;
    return x;
  } else {
    return to<T>(generate<L>([&](int i) {
      const float ahead = __shfl_sync(~0u, x[(i + HALF) & 7], lane + ((i + HALF) >> 3));
      const float behind = __shfl_sync(~0u, x[(i - HALF) & 7], lane + ((i - HALF) >> 3));
      return L::column(i) < HALF ? -ahead : behind;
    }));
  }
}

// `turned` in the first SIZE columns, and x in the rest.
template <int SIZE, class T, class L> INLINE auto first_columns(auto turned, Values<T, L> x) {
  if constexpr (SIZE == L::WIDTH) return turned;
  else return generate<L>([&](int i) { return L::column(i) < SIZE ? turned[i] : x[i]; });
}

INLINE auto apply_rotary(auto x, auto cos, auto sin, auto size, auto neox) {
  return first_columns<size.value>(x * cos + partners<size.value, neox.value>(x) * sin, x);
}

INLINE auto rotary_embedding(auto x, auto cos, auto sin, auto size, auto neox) {
  return first_columns<size.value>(widen(x) * cos + widen(partners<size.value, neox.value>(x)) * sin, x);
}

INLINE auto apply_rotary_backward(auto grad, auto cos, auto sin, auto size, auto neox) {
  return first_columns<size.value>(grad * cos - partners<size.value, neox.value>(grad * sin), grad);
}
