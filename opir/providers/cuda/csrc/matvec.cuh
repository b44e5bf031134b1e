// The matrix-vector skeleton. A cluster takes TILES tiles of 8 output columns, from each matrix of one epilogue.
// Its warps share out K, LOADS spans of 64 bytes each at a step, and add up through shared memory.
//
// Where K is the inner dimension, a quad reads one column's span, and a cluster is one block. Where it is the outer
// one, a warp reads whole lines, which makes 8 tiles. That leaves few clusters, so each has several blocks (split-K).
//
// The shape S has: T, K, K_OUTER, ROWS, CLUSTER, WARPS, LOADS, TILES, MATRICES (the most of any epilogue), VECTOR and X_VECTOR
// (how many elements move at once), STEP (how much of K a step covers), STAGED (whether the rows go through stages, and shared memory) and SCALED (whether
// those also make a scale for each row). With PAIRED, the two matrices are the even and the odd columns of one that has
// K outermost. F is the weights' format, and W the type that they are stored as. With PACKED, see packed.cuh.

template <class T> struct Matrix { const T* at; long long stride; };

// The first matrix of a stack, or its biases, and how far apart the others are.
template <class T> struct Stack {
  Matrix<T> first;
  long long apart;
  INLINE Matrix<T> operator[](int number) const { return {first.at + number * apart, first.stride}; }
};

template <int Width, class T, int MATRICES, class P> struct Epilogue {
  static constexpr int WIDTH = Width, TILES = (Width + 7) / 8, COUNT = MATRICES;
  using Sums = Values<float, Layout<Width, 1, 1, TILES>>;
  Matrix<T> matrices[MATRICES];
  P part;
};

template <int WIDTH, class T, int MATRICES, class P>
INLINE auto epilogue(const Matrix<T> (&matrices)[MATRICES], P part) {
  Epilogue<WIDTH, T, MATRICES, P> made = {{}, part};
  UNROLL for (int m = 0; m < MATRICES; m++) made.matrices[m] = matrices[m];
  return made;
}

// The weights that a block multiplies.
template <class S> struct Share {
  Matrix<typename S::W> matrices[S::MATRICES];
  int first_tile, width;
};

// Each block of a cluster finishes so many of its tiles, and each thread takes one row of one through the epilogue.
template <class S> constexpr int OWN_TILES = S::TILES / S::CLUSTER;
template <class S> INLINE int own_rank() { return blockIdx.x % S::CLUSTER; }
template <class S> INLINE int own_row() { return threadIdx.x % S::ROWS; }
template <class S> INLINE int own_tile() { return threadIdx.x / S::ROWS; }

// Fills `share` from the epilogue that `cluster` falls in, and returns its part, placed.
// An epilogue with one matrix beside others with two multiplies by it twice.
// Other threads, and the other epilogues' parts, load their first tile and store nothing.
template <class S, class E, class... Others>
INLINE auto choose(Share<S>& share, int cluster, const E& first, const Others&... others) {
  constexpr int CLUSTERS = (E::TILES + S::TILES - 1) / S::TILES;
  const bool chosen = cluster >= 0 && (cluster < CLUSTERS || !sizeof...(others));
  if (cluster >= 0) {
    UNROLL for (int m = 0; m < S::MATRICES; m++) share.matrices[m] = first.matrices[m % E::COUNT];
    share.first_tile = cluster * S::TILES, share.width = E::WIDTH;
  }
  const int tile = cluster * S::TILES + own_rank<S>() * OWN_TILES<S> + own_tile<S>();
  const bool live = chosen && own_tile<S>() < OWN_TILES<S> && tile < E::TILES;
  const auto placed = first.part.prefetch(live ? own_row<S>() * E::TILES + tile : 0, live, live);
  const auto placed_others = [&] {
    if constexpr (sizeof...(others)) return choose(share, cluster - CLUSTERS, others...);
    else return NOTHING;
  }();
  return Placed{[=] {
    const auto loaded = placed.load();
    const auto loaded_others = placed_others.load();
    return Loaded{[=](const float (&sums)[S::MATRICES][8]) {
      const auto accumulator = [&](int m) {
        typename E::Sums values;
        UNROLL for (int i = 0; i < 8; i++) values.words[i] = __float_as_uint(sums[m][i]);
        return values;
      };
      if (!chosen) loaded_others.compute(sums);
      else if constexpr (E::COUNT == 1) loaded.compute(accumulator(0));
      else loaded.compute(accumulator(0), accumulator(1));
    }};
  }};
}

// The prologue's results. A pitch of 4 runs more than a multiple of 8 keeps two quads' rows in different banks.
template <class S> struct Staged {
  Run rows[S::ROWS][S::STAGED ? (S::K * sizeof(typename S::T) + 127) / 128 * 8 + 4 : 1];
  float scales[S::ROWS];

  template <class T, class L> INLINE void put(int row, const Values<T, L>& x) {
    UNROLL for (int chunk = 0; chunk < L::CHUNKS; chunk++) {
      const int at = chunk * L::THREADS + threadIdx.x;
      const unsigned* w = x.words + 2 * sizeof(T) * chunk;
      if (at >= S::K / 8) continue;
      if constexpr (sizeof(T) == 2) rows[row][at] = {w[0], w[1], w[2], w[3]};
      else ((uint2*)rows[row])[at] = {w[0], w[1]};
    }
  }

  template <class A, class B> INLINE void put(int row, const Pair<A, B>& scaled) {
    put(row, scaled.first);
    if (threadIdx.x == 0) scales[row] = scaled.second[0];
  }
};

// The prologue for rows ROW and after, placed. All its loads come first.
template <class S, int ROW = 0> INLINE auto stage_rows(const auto& prologue, Staged<S>& staged) {
  const auto placed = prologue.prefetch(ROW, blockIdx.x == ROW % gridDim.x, ROW == 0 && blockIdx.x == 0);
  const auto placed_others = [&] {
    if constexpr (ROW + 1 < S::ROWS) return stage_rows<S, ROW + 1>(prologue, staged);
    else return NOTHING;
  }();
  return Placed{[=, &staged] {
    const auto loaded = placed.load();
    const auto loaded_others = placed_others.load();
    return Loaded{[=, &staged] {
      staged.put(ROW, loaded.compute());
      __syncthreads();
      loaded_others.compute();
    }};
  }};
}

// A thread's weights for one step. A set is 8 output columns, one to a quad, and a run holds 8 or 16 values of K.
template <class S> struct Weights {
  using T = typename S::T;
  static constexpr int SPAN = 64 / sizeof(T), SETS = S::TILES * S::MATRICES;
  const T* at[SETS];
  long long strides[S::MATRICES];
  Run stored[SETS][S::LOADS];

  // Quads with no column of their own repeat the last one. With K outermost, quad q has tile q, and set s column s.
  INLINE Weights(const Share<S>& share) {
    UNROLL for (int set = 0; set < SETS; set++) {
      const auto matrix = share.matrices[set / S::TILES];
      strides[set / S::TILES] = matrix.stride;
      if constexpr (S::K_OUTER) at[set] = matrix.at + first_column(share, set);
      else at[set] = matrix.at + min((share.first_tile + set % S::TILES) * 8 + quad(), share.width - 1) * matrix.stride;
    }
  }

  // With K outermost: where the quad's tile starts. Paired matrices are read as they lie, as 16 tiles in a row.
  static INLINE int first_column(const Share<S>& share, int set) {
    if constexpr (S::PAIRED) return min((2 * share.first_tile + set / 8 * 8 + quad()) * 8, 2 * share.width - 8);
    else return min((share.first_tile + quad()) * 8, share.width - 8);
  }

  // With K outermost, what is stored for set s is row k + s of the tile.
  INLINE const T* address(int set, int k) const {
    return S::K_OUTER ? at[set] + (k + set % 8) * strides[set / S::TILES] : at[set] + k;
  }

  INLINE void load(int k, const auto& inside) {
    UNROLL for (int set = 0; set < SETS; set++) {
      UNROLL for (int i = 0; i < S::LOADS; i++) stored[set][i] = stream_run<S::VECTOR>(address(set, k + SPAN * i), inside(i));
    }
  }

  INLINE void prefetch(int k) const {
    UNROLL for (int set = 0; set < SETS; set++) {
      UNROLL for (int i = 0; i < S::LOADS; i += S::K_OUTER ? 1 : 2) {
        prefetch_line(address(set, min(k + SPAN * i, S::K - (S::K_OUTER ? 8 : 1))));
      }
    }
  }

  INLINE Run run(int set, int i) const {
    if constexpr (!S::K_OUTER) return stored[set][i];
    Run column;
    UNROLL for (int pair = 0; pair < 4; pair++) {
      const auto word = [&](int k) { return stored[set / 8 * 8 + k][i].words[set % 8 / 2]; };
      column.words[pair] = __byte_perm(word(2 * pair), word(2 * pair + 1), set % 2 ? 0x7632 : 0x5410);
    }
    return column;
  }
};

// Where the warps of a cluster leave their sums of the tiles that this block finishes.
template <class S> struct Partials {
  static constexpr int COUNT = S::CLUSTER * S::WARPS, ROW_HALVES = S::ROWS > 8 ? 2 : 1;
  struct __align__(16) Tile { float sums[8]; };
  Tile tiles[COUNT][S::MATRICES][OWN_TILES<S>][S::ROWS];
  Mailbox<S::CLUSTER> mailbox;

  // `sum(set, i)` is number i of what the tensor cores left in this lane; see `multiply`.
  INLINE void send(int warp, const auto& sum) {
    UNROLL for (int set = 0; set < S::TILES * S::MATRICES; set += S::K_OUTER ? 4 : 1) {
      UNROLL for (int half = 0; half < ROW_HALVES; half++) {
        const int odd = set % 8 / 4, row = 8 * half + (S::K_OUTER ? 2 * place_in_quad() + odd : quad());
        if (row >= S::ROWS) continue;
        if constexpr (S::K_OUTER) {
          Tile own;
          UNROLL for (int i = 0; i < 8; i++) own.sums[i] = sum(set / 8 * 8 + i / 2 * 2 + half, i % 2 * 2 + odd);
          const int matrix = S::PAIRED ? quad() % 2 : set / 8, tile = S::PAIRED ? set / 8 * 4 + quad() / 2 : quad();
          mailbox.send(tiles[warp][matrix][tile % OWN_TILES<S>][row], tile / OWN_TILES<S>, own);
        } else {
          float2* to = (float2*)tiles[warp][set / S::TILES][set % S::TILES][row].sums;
          to[place_in_quad()] = {sum(set, 2 * half), sum(set, 2 * half + 1)};
        }
      }
    }
  }

  // Waits for all of them. Returns how many of `tiles` the epilogue's threads still have to add up.
  INLINE int await() {
    mailbox.await();
    if constexpr (!S::K_OUTER && !S::PACKED) return COUNT;
    constexpr int SIZE = sizeof(tiles[0]) / sizeof(float);
    for (int i = threadIdx.x; i < SIZE; i += 32 * S::WARPS) {
      float chains[4] = {};
      UNROLL for (int from = 0; from < COUNT; from++) chains[from % 4] += ((float*)tiles[from])[i];
      ((float*)tiles[0])[i] = (chains[0] + chains[1]) + (chains[2] + chains[3]);
    }
    __syncthreads();
    return 1;
  }

  // Adds up so many of `tiles`, for the tile and row that this thread takes through the epilogue.
  INLINE void add_up(float (&totals)[S::MATRICES][8], int count) const {
    UNROLL for (int m = 0; m < S::MATRICES; m++) {
      UNROLL for (int from = 0; from < count; from++) {
        UNROLL for (int i = 0; i < 8; i++) {
          float& total = S::PAIRED ? totals[i % S::MATRICES][4 * m + i / 2] : totals[m][i];
          total += tiles[from][m][own_tile<S>()][own_row<S>()].sums[i];
        }
      }
    }
  }
};

template <class S, class F> struct PackedSums {};

// The tensor cores take 16 rows of one factor and 8 of the other. The 16 are those of x, so that a block needs only one
// tile. With K outermost there are 8 tiles anyway, and two sets as the 16 halve the sums that a thread holds: `set`
// then stands for the pair of sets that it is in, and for a half of the rows.
template <class S, class F>
INLINE void multiply(float (&sums)[4], const Run& x, const Run& low_x, const Weights<S>& weights, int set, int i) {
  UNROLL for (int part = 0; part < F::PARTS; part++) {
    const auto weight = [&](int own) { return F::decode(weights.run(own, i), part); };
    if constexpr (!S::K_OUTER) {
      multiply_runs<typename F::Factor>(sums, F::decode(x, part), S::ROWS > 8 ? F::decode(low_x, part) : Run{}, weight(set));
    } else if (set % 2 == 0 || S::ROWS > 8) {
      multiply_runs<typename F::Factor>(sums, weight(set & ~1), weight(set | 1), F::decode(set % 2 ? low_x : x, part));
    }
  }
}

// `prologue` is a part if the rows are staged, and else gives a row's address. With `early`, no kernel that may still be
// running writes the weights, so they are loaded before the wait: that keeps memory busy from one kernel to the next.
// `aside` places any short products (short.cuh).
template <class S, class F> INLINE void matrix_vector(bool early, const auto& prologue, const auto& aside, const auto&... epilogues) {
  using T = typename S::T;
  constexpr int SPAN = Weights<S>::SPAN, SETS = Weights<S>::SETS, ROW_HALVES = Partials<S>::ROW_HALVES;
  constexpr int STEP = S::STEP, STEPS = (S::K + STEP - 1) / STEP;
  __shared__ Staged<S> staged;
  __shared__ Partials<S> partials;
  const int warp = threadIdx.x / 32 * S::CLUSTER + own_rank<S>();
  int k = warp * S::LOADS * SPAN + place_in_quad() * SPAN / 4;
  const auto inside = [&](int load) { return S::K % STEP == 0 || k + SPAN * load < S::K; };

  // Otherwise the next kernel starts only after the wait, which makes this launch a barrier.
  if (early) let_next_kernel_start();
  const auto placed_rows = [&] {
    if constexpr (S::STAGED) return stage_rows<S>(prologue, staged);
    else return NOTHING;
  }();
  Share<S> share;
  const auto placed_epilogue = choose(share, blockIdx.x / S::CLUSTER, epilogues...);
  const auto placed_aside = aside();
  Weights<S> weights(share);
  // Quads with no row of their own repeat the last one.
  const T* rows[ROW_HALVES];
  UNROLL for (int half = 0; half < ROW_HALVES; half++) {
    int row = min(8 * half + quad(), S::ROWS - 1);
    if constexpr (S::PACKED) row = PackedSums<S, F>::row(half);
    if constexpr (S::STAGED) rows[half] = (const T*)staged.rows[row];
    else rows[half] = prologue(row);
  }

  if (early) weights.load(k, inside);
  else weights.prefetch(k);
  partials.mailbox.open(sizeof(partials.tiles));
  wait_for_previous_kernel(weights.at[0]);
  const auto loaded_rows = placed_rows.load();
  const auto loaded_epilogue = placed_epilogue.load();
  const auto loaded_aside = placed_aside.load();
  if (!early) weights.load(k, inside);
  if constexpr (S::STAGED) issue_loads();
  loaded_rows.compute();

  if constexpr (S::PACKED) {
    const auto read_rows = [&](int half, int k, bool wanted) {
      if constexpr (S::STAGED) return wanted ? *(const Run*)(rows[half] + k) : Run{};
      else return load_run<S::X_VECTOR>(rows[half] + k, wanted);
    };
    PackedSums<S, F> sums;
    sums.load(k, read_rows);
    if constexpr (!S::STAGED) issue_loads();
    sums.multiply(weights, k, read_rows);
    sums.send(partials, warp, [](int, float sum) { return sum; });
  } else {
    // Two chains of sums hide the tensor cores' latency.
    constexpr int CHAINS = SETS == 1 ? 2 : 1;
    float sums[SETS][CHAINS][4] = {};
    _Pragma("unroll 1") for (int step = 1;; step++) {
      Run x[2][S::LOADS] = {};
      UNROLL for (int i = 0; i < S::LOADS; i++) {
        UNROLL for (int half = 0; half < ROW_HALVES; half++) {
          if constexpr (!S::STAGED) x[half][i] = load_run<S::X_VECTOR>(rows[half] + k + SPAN * i, inside(i));
          else if (inside(i)) x[half][i] = *(const Run*)(rows[half] + k + SPAN * i);
        }
      }
      if constexpr (!S::STAGED) issue_loads();
      UNROLL for (int i = 0; i < S::LOADS; i++) {
        UNROLL for (int set = 0; set < SETS; set++) {
          multiply<S, F>(sums[set][i % CHAINS], x[0][i], x[1][i], weights, set, i);
        }
      }
      if (step == STEPS) break;
      k += STEP;
      weights.load(k, inside);
      if constexpr (S::STAGED) issue_loads();
    }
    partials.send(warp, [&](int set, int i) {
      return CHAINS == 1 ? sums[set][0][i] : sums[set][0][i] + sums[set][CHAINS - 1][i];
    });
  }

  loaded_aside.compute();
  const int count = partials.await();
  if (own_tile<S>() >= OWN_TILES<S>) return;
  float totals[S::MATRICES][8] = {};
  partials.add_up(totals, count);
  UNROLL for (int m = 0; m < S::MATRICES; m++) {
    UNROLL for (int i = 0; i < 8 && S::SCALED; i++) totals[m][i] *= staged.scales[own_row<S>()];
  }
  loaded_epilogue.compute(totals);
}
