// Short products, which sum over so few columns K that a quad works out one result. They run beside a matrix-vector
// launch's own products, on other rows, and their sums go to its epilogues. A low-rank adapter's second product is one.

// The clusters from `first_cluster` on multiply by `weight`, and leave the sums in their `slot`.
template <class T> struct Short { const T *rows, *weight; long long stride; int first_cluster, clusters, width, slot; };

template <class S, int SLOTS> struct ShortSums {
  static constexpr int COLUMNS = 8 * OWN_TILES<S>, COUNT = SLOTS * S::ROWS * COLUMNS;
  float sums[COUNT];

  // Those of the row and the tile that this thread takes through the epilogue.
  template <class L> INLINE auto own(int slot) const {
    return generate<L>([&](int i) { return sums[(slot * S::ROWS + own_row<S>()) * COLUMNS + 8 * own_tile<S>() + i]; });
  }
};

template <class S, int K, bool ALIGNED, class T, int SLOTS, int N>
INLINE auto short_products(ShortSums<S, SLOTS>& shared, const Short<T> (&products)[N]) {
  using Sums = ShortSums<S, SLOTS>;
  using Four = Values<T, Layout<8, 1, 1, 1>>;
  constexpr int QUADS = 8 * S::WARPS, VECTOR = ALIGNED ? 4 : 1;
  const int cluster = blockIdx.x / S::CLUSTER, first_item = threadIdx.x / 4, first_k = 4 * place_in_quad();

  // A row and a row of the weight, or null for a sum that nothing reads.
  const auto factors = [=](int item) {
    Pair<const T*, const T*> found = {};
    UNROLL for (int n = 0; n < N; n++) {
      const Short<T> product = products[n];
      const int own = cluster - product.first_cluster;
      const int column = 8 * (own * S::TILES + own_rank<S>() * OWN_TILES<S>) + item % Sums::COLUMNS;
      if (own >= 0 && own < product.clusters && item / Sums::COLUMNS / S::ROWS == product.slot && column < product.width) {
        found = {product.rows + item / Sums::COLUMNS % S::ROWS * K, product.weight + column * product.stride};
      }
    }
    return found;
  };
  const auto load = [](const Pair<const T*, const T*>& from, int k) {
    Pair<Four, Four> loaded = {};
    UNROLL for (int i = 0; i < 4 && from.first && k < K; i += VECTOR) {
      read<VECTOR * sizeof(T)>(loaded.first.words, i * sizeof(T), from.first + k + i);
      read<VECTOR * sizeof(T)>(loaded.second.words, i * sizeof(T), from.second + k + i);
    }
    return loaded;
  };

  const auto first = factors(first_item);
  if (first.second) prefetch_line(first.second + place_in_quad() * (K / 4));
  return Placed{[=, &shared] {
    // For one row and a small K, this load is the only one, and it arrives while the block multiplies.
    const auto early = load(first, first_k);
    return Loaded{[=, &shared] {
      _Pragma("unroll 1") for (int start = 0; start < Sums::COUNT; start += QUADS) {
        const auto from = start ? factors(start + first_item) : first;
        float sum = 0.f;
        UNROLL for (int k = 0; k < K; k += 16) {
          const auto loaded = start || k ? load(from, k + first_k) : early;
          UNROLL for (int i = 0; i < 4; i++) sum = fmaf(loaded.first[i], loaded.second[i], sum);
        }
        sum = reduce_lanes<4>([](float a, float b) { return a + b; }, sum);
        if (start + first_item < Sums::COUNT && place_in_quad() == 0) shared.sums[start + first_item] = sum;
      }
    }};
  }};
}
