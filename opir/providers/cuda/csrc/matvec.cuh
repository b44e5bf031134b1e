// The matrix-vector skeleton. A block takes TILES tiles of 8 output columns, from each matrix of one epilogue.
// Its warps share out the depth, LOADS spans of 64 bytes each at a step, and add up through shared memory.
//
// The shape S has: T, DEPTH, ROWS, WARPS, LOADS, TILES, MATRICES (of an epilogue), VECTOR and X_VECTOR (how many
// elements move at once), STAGED (whether the rows go through stages, and shared memory) and SCALED (whether those
// also make a scale for each row).

template <class T> struct Matrix { const T* at; long long stride; };

template <int Width, class T, int MATRICES, class Part> struct Epilogue {
  static constexpr int WIDTH = Width, TILES = (Width + 7) / 8;
  using Sums = Values<float, Layout<Width, 1, 1, TILES>>;
  Matrix<T> matrices[MATRICES];
  Part part;
};

template <int WIDTH, class T, int MATRICES, class Part>
INLINE auto epilogue(const Matrix<T> (&matrices)[MATRICES], Part part) {
  Epilogue<WIDTH, T, MATRICES, Part> made = {{}, part};
  UNROLL for (int m = 0; m < MATRICES; m++) made.matrices[m] = matrices[m];
  return made;
}

// The weights that a block multiplies.
template <class S> struct Share {
  Matrix<typename S::T> matrices[S::MATRICES];
  int first_tile, width;
};

// Which of the block's sums a thread takes through the epilogue.
template <class S> INLINE int own_row() { return threadIdx.x % S::ROWS; }
template <class S> INLINE int own_tile() { return threadIdx.x / S::ROWS; }

// Fills `share` from the epilogue that `block` falls in. Returns its part in the phases that PartWriter describes.
// Other threads, and the other epilogues' parts, load their first tile and store nothing.
template <class S, class E, class... Others>
INLINE auto choose(Share<S>& share, int block, const E& first, const Others&... others) {
  constexpr int BLOCKS = (E::TILES + S::TILES - 1) / S::TILES;
  const bool chosen = block >= 0 && (block < BLOCKS || !sizeof...(others));
  if (block >= 0) {
    UNROLL for (int m = 0; m < S::MATRICES; m++) share.matrices[m] = first.matrices[m];
    share.first_tile = block * S::TILES, share.width = E::WIDTH;
  }
  const int tile = block * S::TILES + own_tile<S>();
  const bool live = chosen && own_tile<S>() < S::TILES && tile < E::TILES;
  const auto load = first.part(live ? own_row<S>() * E::TILES + tile : 0, live, live);
  const auto load_others = [&] {
    if constexpr (sizeof...(others)) return choose(share, block - BLOCKS, others...);
    else return [] { return [](const auto&) {}; };
  }();
  return [=] {
    const auto run = load();
    const auto run_others = load_others();
    return [=](const float (&sums)[S::MATRICES][8]) {
      const auto given = [&](int m) {
        typename E::Sums values;
        UNROLL for (int i = 0; i < 8; i++) values.words[i] = __float_as_uint(sums[m][i]);
        return values;
      };
      if (!chosen) run_others(sums);
      else if constexpr (S::MATRICES == 1) run(given(0));
      else run(given(0), given(1));
    };
  };
}

// The prologue's results. A pitch of 4 runs more than a multiple of 8 keeps two quads' rows in different banks.
template <class S> struct Staged {
  Run rows[S::ROWS][S::STAGED ? (S::DEPTH * sizeof(typename S::T) + 127) / 128 * 8 + 4 : 1];
  float scales[S::ROWS];

  template <class T, class L> INLINE void put(int row, const Values<T, L>& x) {
    UNROLL for (int chunk = 0; chunk < L::CHUNKS; chunk++) {
      const int at = chunk * L::THREADS + threadIdx.x;
      const unsigned* w = x.words + 2 * sizeof(T) * chunk;
      if (at >= S::DEPTH / 8) continue;
      if constexpr (sizeof(T) == 2) rows[row][at] = {w[0], w[1], w[2], w[3]};
      else ((uint2*)rows[row])[at] = {w[0], w[1]};
    }
  }

  template <class A, class B> INLINE void put(int row, const Pair<A, B>& scaled) {
    put(row, scaled.first);
    if (threadIdx.x == 0) scales[row] = scaled.second[0];
  }
};

// Runs the prologue on rows ROW and after, all loads first.
template <class S, int ROW = 0> INLINE auto stage_rows(const auto& prologue, Staged<S>& staged) {
  const auto load = prologue(ROW, blockIdx.x == ROW % gridDim.x, ROW == 0 && blockIdx.x == 0);
  const auto load_others = [&] {
    if constexpr (ROW + 1 < S::ROWS) return stage_rows<S, ROW + 1>(prologue, staged);
    else return [] { return [] {}; };
  }();
  return [=, &staged] {
    const auto run = load();
    const auto run_others = load_others();
    return [=, &staged] {
      staged.put(ROW, run());
      __syncthreads();
      run_others();
    };
  };
}

// `prologue` is a part if the rows are staged, and else gives a row's address. With `early`, no kernel that may still be
// running writes the weights, so they are loaded before the wait: that keeps memory busy from one kernel to the next.
template <class S> INLINE void matrix_vector(bool early, const auto& prologue, const auto&... epilogues) {
  using T = typename S::T;
  constexpr int SPAN = 64 / sizeof(T), STEP = S::WARPS * S::LOADS * SPAN, STEPS = (S::DEPTH + STEP - 1) / STEP;
  constexpr int SETS = S::TILES * S::MATRICES, HALVES = S::ROWS > 8 ? 2 : 1;
  __shared__ Staged<S> staged;
  __shared__ __align__(16) float partial[S::WARPS][S::MATRICES][S::TILES][S::ROWS][8];
  const int warp = threadIdx.x / 32;
  int column = warp * S::LOADS * SPAN + place_in_quad() * SPAN / 4;
  const auto inside = [&](int load) { return S::DEPTH % STEP == 0 || column + SPAN * load < S::DEPTH; };

  // Otherwise the next kernel starts only after the wait, which makes this launch a barrier.
  if (early) let_next_kernel_start();
  const auto load_rows = [&] {
    if constexpr (S::STAGED) return stage_rows<S>(prologue, staged);
    else return [] { return [] {}; };
  }();
  Share<S> share;
  const auto load_epilogue = choose(share, blockIdx.x, epilogues...);
  // Quads with no row of their own repeat the last one, of the weights and of x alike.
  const T* weights[SETS];
  UNROLL for (int set = 0; set < SETS; set++) {
    const auto matrix = share.matrices[set / S::TILES];
    weights[set] = matrix.at + min((share.first_tile + set % S::TILES) * 8 + quad(), share.width - 1) * matrix.stride;
  }
  const T* rows[HALVES];
  UNROLL for (int half = 0; half < HALVES; half++) {
    const int row = min(8 * half + quad(), S::ROWS - 1);
    if constexpr (S::STAGED) rows[half] = (const T*)staged.rows[row];
    else rows[half] = prologue(row);
  }

  Run w[SETS][S::LOADS];
  const auto load_weights = [&] {
    UNROLL for (int set = 0; set < SETS; set++) {
      UNROLL for (int i = 0; i < S::LOADS; i++) w[set][i] = stream_run<S::VECTOR>(weights[set] + column + SPAN * i, inside(i));
    }
  };
  if (early) {
    load_weights();
  } else {
    UNROLL for (int set = 0; set < SETS; set++) {
      UNROLL for (int i = 0; i < S::LOADS; i += 2) prefetch_line(weights[set] + min(column + SPAN * i, S::DEPTH - 1));
    }
  }
  wait_for_previous_kernel(weights[0]);
  const auto run_prologue = load_rows();
  const auto run_epilogue = load_epilogue();
  if (!early) load_weights();
  if constexpr (S::STAGED) issue_loads();
  run_prologue();

  // Two chains of sums hide the tensor cores' latency.
  constexpr int CHAINS = SETS == 1 ? 2 : 1;
  float sums[SETS][CHAINS][4] = {};
  _Pragma("unroll 1") for (int step = 1;; step++) {
    Run x[2][S::LOADS] = {};
    UNROLL for (int i = 0; i < S::LOADS; i++) {
      UNROLL for (int half = 0; half < HALVES; half++) {
        if constexpr (!S::STAGED) x[half][i] = load_run<S::X_VECTOR>(rows[half] + column + SPAN * i, inside(i));
        else if (inside(i)) x[half][i] = *(const Run*)(rows[half] + column + SPAN * i);
      }
    }
    if constexpr (!S::STAGED) issue_loads();
    UNROLL for (int i = 0; i < S::LOADS; i++) {
      UNROLL for (int set = 0; set < SETS; set++) {
        multiply_runs<T, HALVES == 2>(sums[set][i % CHAINS], x[0][i], x[1][i], w[set][i]);
      }
    }
    if (step == STEPS) break;
    column += STEP;
    load_weights();
    if constexpr (S::STAGED) issue_loads();
  }

  UNROLL for (int set = 0; set < SETS; set++) {
    UNROLL for (int half = 0; half < HALVES; half++) {
      const auto total = [&](int i) { return CHAINS == 1 ? sums[set][0][i] : sums[set][0][i] + sums[set][CHAINS - 1][i]; };
      if (8 * half + quad() >= S::ROWS) continue;
      float* to = partial[warp][set / S::TILES][set % S::TILES][8 * half + quad()];
      ((float2*)to)[place_in_quad()] = {total(2 * half), total(2 * half + 1)};
    }
  }
  __syncthreads();
  if (own_tile<S>() >= S::TILES) return;
  float totals[S::MATRICES][8] = {};
  UNROLL for (int m = 0; m < S::MATRICES; m++) {
    UNROLL for (int from = 0; from < S::WARPS; from++) {
      UNROLL for (int i = 0; i < 8; i++) totals[m][i] += partial[from][m][own_tile<S>()][own_row<S>()][i];
    }
    UNROLL for (int i = 0; i < 8 && S::SCALED; i++) totals[m][i] *= staged.scales[own_row<S>()];
  }
  run_epilogue(totals);
}
