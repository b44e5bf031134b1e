// The matrix-vector skeletons' weights and sums for a packed format, whose stage F decodes 8 weights at a time.
//
// A run of 16 bytes holds PARTS of those, which share a scale. Two sets of columns are the tensor cores' 16 rows, and the
// rows of x their other 8. Where x has fewer, the spare ones hold it at the next spans of K: a thread then loads x once
// for FOLD spans, and of each span's sums only those of its own rows count.
//
// The shape S also has BITS, and GROUP and GROUP_ROWS, the size of a scale's group. Its W is a `Packed`.

template <class ScaleType, class ZeroType> struct Packed { using Scale = ScaleType; using Zero = ZeroType; };

// The zero points lie as the scales do.
template <class Scale, class Zero> struct Matrix<Packed<Scale, Zero>> {
  const unsigned char* at;
  long long stride;
  const Scale* scales;
  const Zero* zeros;
  long long scale_stride;
};

template <class Scale, class Zero> struct Stack<Packed<Scale, Zero>> {
  Matrix<Packed<Scale, Zero>> first;
  long long apart, scales_apart;

  INLINE auto operator[](int number) const {
    auto matrix = first;
    matrix.at += number * apart, matrix.scales += number * scales_apart;
    if constexpr (!is_none<Zero>) matrix.zeros += number * scales_apart;
    return matrix;
  }
};

template <class T> INLINE T read_one(const T* at) {
  unsigned word = 0;
  read<sizeof(T)>(&word, 0, at);
  if constexpr (same<T, float>) return __uint_as_float(word);
  else if constexpr (sizeof(T) == 2) return {(unsigned short)word};
  else return word;
}

template <class S> requires(S::PACKED != 0) struct Weights<S> {
  using Zero = typename S::W::Zero;
  static constexpr int PARTS = 16 / S::BITS, SPAN = 32 * PARTS, SETS = S::TILES * S::MATRICES;
  Matrix<typename S::W> matrices[S::MATRICES];
  const unsigned char* at[SETS];
  unsigned first_scale[SETS];
  Run stored[SETS][S::LOADS];
  typename S::W::Scale scales[SETS][S::LOADS];
  Zero zeros[SETS][S::LOADS];

  // Quads with no column of their own repeat the last one.
  static INLINE unsigned column(const Share<S>& share, int set) {
    return min((share.first_tile + set % S::TILES) * 8 + quad(), share.width - 1);
  }

  INLINE Weights(const Share<S>& share) {
    UNROLL for (int set = 0; set < SETS; set++) {
      const auto matrix = matrices[set / S::TILES] = share.matrices[set / S::TILES];
      at[set] = matrix.at + column(share, set) * matrix.stride;
      first_scale[set] = column(share, set) / S::GROUP_ROWS * (unsigned)matrix.scale_stride;
    }
  }

  // Past the end of K, where x counts as zero, a thread reads the last run again.
  static INLINE unsigned clamped(int k) { return S::K % S::STEP == 0 ? k : min(k, S::K - SPAN / 4); }

  INLINE void load(int set, int i, int k) {
    const unsigned own = clamped(k + SPAN * i), group = S::GROUP < S::K ? own / S::GROUP : 0;
    stored[set][i] = stream_run<S::VECTOR>(at[set] + own / (8 / S::BITS), true);
    scales[set][i] = read_one(matrices[set / S::TILES].scales + first_scale[set] + group);
    if constexpr (!is_none<Zero>) zeros[set][i] = read_one(matrices[set / S::TILES].zeros + first_scale[set] + group);
  }

  INLINE void load(int k, const auto&) {
    UNROLL for (int i = 0; i < S::LOADS; i++) {
      UNROLL for (int set = 0; set < SETS; set++) load(set, i, k);
    }
  }

  // Each lane of a quad takes one line, which is two spans.
  INLINE void prefetch(int k) const {
    const unsigned own = k + place_in_quad() * (2 * SPAN - SPAN / 4);
    if (2 * place_in_quad() >= S::LOADS || own >= S::K) return;
    UNROLL for (int set = 0; set < SETS; set++) prefetch_line(at[set] + own / (8 / S::BITS));
  }

  template <class F> INLINE auto decode(int set, int i, int part) const {
    return F::template decode<typename S::T>(stored[set][i].words + part * 4 / PARTS, scales[set][i], zeros[set][i]);
  }
};

template <class S, class F> requires(S::PACKED != 0) struct PackedSums<S, F> {
  static constexpr int PARTS = Weights<S>::PARTS, SPAN = Weights<S>::SPAN, SETS = Weights<S>::SETS;
  static constexpr int HALVES = S::ROWS > 8 ? 2 : 1, HEIGHT = S::ROWS > 4 ? 8 : S::ROWS > 2 ? 4 : S::ROWS;
  static constexpr int FOLD = S::LOADS * HEIGHT <= 8 ? S::LOADS : S::LOADS % (8 / HEIGHT) ? 1 : 8 / HEIGHT;
  static constexpr bool TALL = HEIGHT == 8;
  Run x[S::LOADS / FOLD][HALVES][PARTS];
  float sums[SETS / 2][HALVES][FOLD][4] = {};

  // Quads with no row of their own repeat the last one.
  static INLINE int row(int half) { return min(8 * half + quad() % HEIGHT, S::ROWS - 1); }

  // The lanes of a quad read x 64 bytes apart, so half of them take each pair of parts the other way round. With many
  // rows, that halves the conflicts between L1's banks.
  static INLINE int turned() { return TALL && PARTS == 4 ? place_in_quad() / 2 : 0; }

  // `read(half, k, wanted)` gives the run of x that starts at k, in the quad's row.
  INLINE void load(int fold, int part, int k, const auto& read) {
    const int own = k + SPAN * (fold * FOLD + quad() / HEIGHT % FOLD);
    UNROLL for (int half = 0; half < HALVES; half++) {
      x[fold][half][part] = read(half, own + 8 * (part ^ turned()), S::K % S::STEP == 0 || own < S::K);
    }
  }

  INLINE void load(int k, const auto& read) {
    UNROLL for (int i = 0; i < S::LOADS / FOLD * PARTS; i++) load(i / PARTS, i % PARTS, k, read);
  }

  INLINE void add(const Weights<S>& weights, int i, int part) {
    using Decoded = decltype(weights.template decode<F>(0, 0, 0));
    UNROLL for (int set = 0; set < SETS; set += 2) {
      const Run first = as_decoded(weights.template decode<F>(set, i, part));
      const Run second = as_decoded(weights.template decode<F>(set + 1, i, part));
      UNROLL for (int half = 0; half < HALVES; half++) {
        const Run values = ordered_as<Decoded>(x[i / FOLD][half][part]);
        multiply_runs<typename S::T>(sums[set / 2][half][i % FOLD], first, second, values);
      }
    }
  }

  // The first step's weights and x are loaded.
  INLINE void multiply(Weights<S>& weights, int k, const auto& read) {
    if constexpr (TALL) multiply_tall(weights, k, read);
    else multiply_few(weights, k, read);
  }

  // Each register is loaded again as soon as it has been used.
  INLINE void multiply_few(Weights<S>& weights, int k, const auto& read) {
    _Pragma("unroll 1") for (int left = (S::K - 1) / S::STEP; left >= 0; left--) {
      k += S::STEP;
      UNROLL for (int i = 0; i < S::LOADS; i++) {
        UNROLL for (int part = 0; part < PARTS; part++) add(weights, i, part);
        if (!left) continue;
        UNROLL for (int set = 0; set < SETS; set++) weights.load(set, i, k);
        UNROLL for (int part = 0; part < PARTS && i % FOLD == FOLD - 1; part++) load(i / FOLD, part, k, read);
      }
    }
  }

  // Many rows leave registers for one span only. So the weights are set aside, and the next ones loaded before it.
  INLINE void multiply_tall(Weights<S>& next, int k, const auto& read) {
    static_assert(S::LOADS == 1);
    _Pragma("unroll 1") for (int left = (S::K - 1) / S::STEP; left >= 0; left--) {
      k += S::STEP;
      Weights<S> weights = next;
      UNROLL for (int i = 0; i < 4 * SETS; i++) {
        const unsigned* words = next.stored[i / 4][0].words;
        weights.stored[i / 4][0].words[i % 4] = turned() ? words[i % 4 ^ 1] : words[i % 4];
      }
      UNROLL for (int set = 0; set < SETS && left; set++) next.load(set, 0, k);
      UNROLL for (int part = 0; part < PARTS; part++) {
        add(weights, 0, part);
        if (left) load(0, part, k, read);
      }
    }
  }

  // `finish(set, sum)` is what the warp leaves for the quad's column of a set.
  INLINE void send(Partials<S>& partials, int warp, const auto& finish) const {
    UNROLL for (int set = 0; set < SETS; set++) {
      UNROLL for (int half = 0; half < HALVES; half++) {
        float own[2] = {};
        UNROLL for (int i = 0; i < 2 * FOLD; i++) {
          const bool counts = FOLD == 1 || (2 * place_in_quad() + i % 2) / HEIGHT == i / 2;
          own[i % 2] = counts ? sums[set / 2][half][i / 2][set % 2 * 2 + i % 2] : own[i % 2];
        }
        if (HEIGHT == 1 && FOLD > 1) own[0] += own[1];
        UNROLL for (int i = 0; i < (HEIGHT > 1 ? 2 : 1); i++) {
          UNROLL for (int apart = (HEIGHT + 1) / 2; 2 * apart < HEIGHT * FOLD; apart *= 2) {
            own[i] += __shfl_xor_sync(~0u, own[i], apart);
          }
          const int row = 8 * half + 2 * place_in_quad() + i, tile = set % S::TILES;
          if (row >= S::ROWS) continue;
          float& to = partials.tiles[warp][set / S::TILES][tile % OWN_TILES<S>][row].sums[quad()];
          partials.mailbox.send(to, tile / OWN_TILES<S>, finish(set, own[i]));
        }
      }
    }
  }
};
