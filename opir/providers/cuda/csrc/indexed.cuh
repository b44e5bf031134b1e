// The matrix-vector skeleton with an index: each slot of each token multiplies one row by the matrix that it names.
// A cluster takes some tiles of one slot. With SUMMED it takes them for a whole token, and its warps share out the slots
// as well as K. Clusters with the same tiles are neighbours, so that a matrix which several slots name is read once.
//
// Beyond what matvec.cuh needs, the shape S has WIDTH, SLOTS, SUMMED, COUNT (of matrices), BIASED and ROUTED. ROWS is 1.

// For what an earlier kernel may still be writing. The value stays out of L1, where a later read would find it stale.
template <class T> INLINE long long peek(const T* at) {
  T value;
  if constexpr (sizeof(T) == 8) asm volatile("ld.relaxed.gpu.global.s64 %0, [%1];" : "=l"(value) : "l"(at) : "memory");
  else asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(at) : "memory");
  return value;
}

template <class T> INLINE float read_number(const T* at) {
  Values<T, Layout<8, 1, 1, 1>> one = {};
  read<sizeof(T)>(one.words, 0, at);
  return one[0];
}

// The column of the biases whose sum lies in register i of a set, in the lanes that hold row 0. See `Partials::send`.
template <class S> INLINE int column_of_sum(const Share<S>& share, int set, int i) {
  if constexpr (S::K_OUTER) return Weights<S>::first_column(share, set) + set % 8 + i / 2;
  else return min((share.first_tile + set % S::TILES) * 8 + 2 * place_in_quad() + i, share.width - 1);
}

// `x`, `index` and `shares` take a token and a slot, and give its row's address, its matrix and its weight. With ROUTED,
// `index` is the router's part instead.
//
// An index in memory is read before the wait as a guess, so that the weights can be fetched early. The kernel before
// has most likely written it by then. It is read again after the wait, and the weights too if it has changed.
template <class S, class F, class T = typename S::T>
INLINE void indexed_matrix_vector(bool early, unsigned tokens, const auto& x, const auto& index, const auto& shares,
                                  const Stack<typename S::W> (&stacks)[S::MATRICES],
                                  const Stack<T> (&biases)[S::MATRICES], const auto& whole) {
  constexpr int SPAN = Weights<S>::SPAN, SETS = Weights<S>::SETS, TOGETHER = S::SUMMED ? S::SLOTS : 1;
  constexpr int STEP = S::STEP, STEPS = (S::K + STEP - 1) / STEP;
  __shared__ Partials<S> partials;
  const unsigned rows = tokens * (S::SLOTS / TOGETHER);
  const int row = blockIdx.x / S::CLUSTER % rows, cluster = blockIdx.x / S::CLUSTER / rows;
  const int warp = threadIdx.x / 32 * S::CLUSTER + own_rank<S>();
  const int token = S::SUMMED ? row : row / S::SLOTS, slot = (S::SUMMED ? warp : row) % S::SLOTS;
  int k = warp / TOGETHER * S::LOADS * SPAN + place_in_quad() * SPAN / 4, matrix = -1;
  const auto within = [&](int load) { return S::K % STEP == 0 || k + SPAN * load < S::K; };
  const auto inside = [&](int load) { return matrix >= 0 && within(load); };
  const auto checked = [](long long number) { return (unsigned long long)number < S::COUNT ? (int)number : -1; };

  // A router's results should be in memory before the next kernel starts, since that one guesses from them.
  if (early && !S::ROUTED) let_next_kernel_start();
  Share<S> share;
  const auto of_row = [&](unsigned tile, bool live, bool wanted) { return whole.prefetch(row * ((S::WIDTH + 7) / 8) + tile, live, wanted); };
  const auto placed_epilogue = choose(share, cluster, Epilogue<S::WIDTH, typename S::W, S::MATRICES, Part<decltype(of_row)>>{{}, {of_row}});
  const auto weights_of_matrix = [&] {
    UNROLL for (int m = 0; m < S::MATRICES; m++) share.matrices[m] = stacks[m][max(matrix, 0)];
    return Weights<S>(share);
  };
  const T* own_row = x(token, slot);
  Run values[S::LOADS];
  PackedSums<S, F> packed;
  const auto read_row = [&](int, int k, bool wanted) { return load_run<S::X_VECTOR>(own_row + k, wanted); };
  const auto load_values = [&] {
    if constexpr (S::PACKED) packed.load(k, read_row);
    else UNROLL for (int i = 0; i < S::LOADS; i++) values[i] = load_run<S::X_VECTOR>(own_row + k + SPAN * i, within(i));
  };

  if constexpr (!S::ROUTED) matrix = checked(index(token, slot));
  Weights<S> weights = weights_of_matrix();
  const auto placed_router = [&] {
    if constexpr (S::ROUTED) return index.prefetch(token, blockIdx.x == token * S::SLOTS * S::CLUSTER, blockIdx.x == 0);
    else return NOTHING;
  }();
  if (!S::ROUTED && early) weights.load(k, inside);
  else if (!S::ROUTED) weights.prefetch(k);
  partials.mailbox.open(sizeof(partials.tiles));
  wait_for_previous_kernel(own_row);

  const int guess = matrix;
  if constexpr (S::ROUTED) {
    __shared__ int routed;
    if (threadIdx.x < 32) {
      const int chosen = placed_router.load().compute().value;
      if (threadIdx.x == slot) routed = chosen;
    }
    __syncthreads();
    matrix = routed;
  } else {
    matrix = checked(index(token, slot));
  }
  const float share_of_slot = shares(token, slot);
  if constexpr (!S::ROUTED) load_values();
  const auto loaded_epilogue = placed_epilogue.load();
  if (S::ROUTED || !early || matrix != guess) {
    weights = weights_of_matrix();
    weights.load(k, inside);
  }
  if constexpr (S::ROUTED) load_values();

  if constexpr (S::PACKED) {
    float added[SETS] = {};
    UNROLL for (int set = 0; set < SETS && S::BIASED; set++) {
      const auto bias = biases[set / S::TILES][max(matrix, 0)];
      if (warp < TOGETHER) added[set] = read_number(bias.at + Weights<S>::column(share, set) * bias.stride);
    }
    issue_loads();
    packed.multiply(weights, k, read_row);
    packed.send(partials, warp, [&](int set, float sum) { return matrix < 0 ? 0.f : (sum + added[set]) * share_of_slot; });
  } else {
    // Two chains of sums hide the tensor cores' latency. Those of a slot's first warp start from the biases.
    constexpr int CHAINS = SETS == 1 ? 2 : 1;
    float sums[SETS][CHAINS][4] = {};
    if (S::BIASED && warp < TOGETHER && matrix >= 0) {
      UNROLL for (int set = 0; set < SETS; set += 1 + S::K_OUTER) {
        const auto bias = biases[set / S::TILES];
        UNROLL for (int i = 0; i < 2 + 2 * S::K_OUTER; i += 1 + S::K_OUTER) {
          sums[set][0][i] = read_number(bias.first.at + matrix * bias.apart + column_of_sum(share, set, i) * bias.first.stride);
        }
      }
    }
    issue_loads();
    _Pragma("unroll 1") for (int step = 1;; step++) {
      UNROLL for (int i = 0; i < S::LOADS; i++) {
        UNROLL for (int set = 0; set < SETS; set++) multiply<S, F>(sums[set][i % CHAINS], values[i], Run{}, weights, set, i);
      }
      if (step == STEPS) break;
      k += STEP;
      weights.load(k, inside);
      load_values();
      issue_loads();
    }

    partials.send(warp, [&](int set, int i) {
      const float sum = CHAINS == 1 ? sums[set][0][i] : sums[set][0][i] + sums[set][CHAINS - 1][i];
      return matrix < 0 ? 0.f : sum * share_of_slot;
    });
  }

  const int count = partials.await();
  if (own_tile<S>() >= OWN_TILES<S>) return;
  float totals[S::MATRICES][8] = {};
  partials.add_up(totals, count);
  loaded_epilogue.compute(totals);
}
