// The decoding skeleton. A block takes HEADS query heads of one key head, one to a quad. In split-KV fashion, the keys are dealt out in
// chunks of KEYS to the warps of its `splits` blocks, and each warp keeps a softmax of its own. The CLUSTER blocks
// of a cluster merge theirs through shared memory; with more splits than that, `merge_splits` does the rest.
//
// With several new tokens, QUERIES, each token of each query head counts as a head, in HEADS and GROUP too.
//
// The shape S has: T, QUERIES, TOKENS_FIRST, SIZE (of a query or a key), VALUE_SIZE, GROUP, HEADS, KEYS, WARPS, CLUSTER, VECTOR, TEAM (the
// threads that take a head through the stages), BY_HEAD (whether the mask differs between heads), and Tiling's FINAL,
// AHEAD and FETCHED.

#define INFINITY __uint_as_float(0x7f800000)

template <class T, long long TOKEN> struct Heads {
  using Element = T;
  T* at;
  long long batch, head;
  INLINE T* row(int token) const { return at + token * TOKEN; }
  INLINE Heads from(int b, int h, int token = 0) const { return {row(token) + b * batch + h * head, batch, head}; }
};

// A softmax over some of the keys, for one run of 8 columns of one head.
struct __align__(16) Partial { float sums[8], running_max, denominator, unused[2]; };

INLINE float exponential(float x) { return power_of_two(x * 1.4426950408889634f); }

// What to subtract from scores whose largest is `running_max`.
INLINE float reference(float running_max) { return running_max == -INFINITY ? 0.f : running_max; }

// Merges one column of `count` partials, LANES neighbouring lanes at it. It lands in sums[0] of the result.
template <int LANES> INLINE Partial merge(const Partial* partials, int count, int column) {
  const auto add = [](float a, float b) { return a + b; };
  float running_max = -INFINITY, sum = 0.f, denominator = 0.f;
  _Pragma("unroll 8") for (int i = 0; i < count / LANES; i++) running_max = fmaxf(running_max, partials[i * LANES + threadIdx.x % LANES].running_max);
  running_max = reduce_lanes<LANES>([](float a, float b) { return fmaxf(a, b); }, running_max);
  _Pragma("unroll 8") for (int i = 0; i < count / LANES; i++) {
    const Partial& partial = partials[i * LANES + threadIdx.x % LANES];
    const float factor = exponential(partial.running_max - reference(running_max));
    sum = fmaf(factor, partial.sums[column], sum), denominator = fmaf(factor, partial.denominator, denominator);
  }
  return {{reduce_lanes<LANES>(add, sum)}, running_max, reduce_lanes<LANES>(add, denominator)};
}

template <class T> INLINE void store_quotient(T* to, const Partial& whole) {
  to->bits = narrow_pair<T>(whole.denominator == 0.f ? 0.f : __fdividef(whole.sums[0], whole.denominator), 0.f);
}

// The result from its element `first` on, where elements are counted as if the heads came before the tokens.
template <class S> struct Output {
  typename S::T* at;
  long long first;
  int heads;

  INLINE auto* operator+(long long offset) const {
    if constexpr (!S::TOKENS_FIRST) return at + first + offset;
    const unsigned row = (first + offset) / S::VALUE_SIZE, head = row % heads;
    const unsigned moved = row - head + head % S::QUERIES * (heads / S::QUERIES) + head / S::QUERIES;
    return at + (long long)moved * S::VALUE_SIZE + (first + offset) % S::VALUE_SIZE;
  }
};

INLINE void merge_splits(auto output, const Partial* partials, long long columns, int count) {
  let_next_kernel_start();
  const long long column = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  wait_for_previous_kernel(partials);
  if (column < columns) store_quotient(output + column, merge<1>(partials + column / 8 * count, count, column % 8));
}

// A stage on the scaled scores, before the mask.
struct SoftCap {
  float limit;
  INLINE float operator()(float score) const { return limit * tanhf(score / limit); }
};

// What a mask's entry adds to a score, or a sink's logit. It is read past L1, since one read comes before the wait.
template <class M> INLINE float bias(const M* entry) {
  if constexpr (same<M, None>) return 0.f;
  unsigned bits;
  if constexpr (same<M, bool>) {
    asm volatile("ld.global.cg.u8 %0, [%1];" : "=r"(bits) : "l"(entry));
    return bits ? 0.f : -INFINITY;
  } else if constexpr (same<M, float>) {
    asm volatile("ld.global.cg.u32 %0, [%1];" : "=r"(bits) : "l"(entry));
    return __uint_as_float(bits);
  } else if constexpr (!same<M, None>) {
    asm volatile("ld.global.cg.u16 %0, [%1];" : "=r"(bits) : "l"(entry));
    return Values<M, Layout<8, 1, 1, 1>>{{bits}}[0];
  }
}

// The mask of a block's heads.
template <class S, class H> struct Mask {
  using M = typename H::Element;
  // Beside an entry above OPEN, one under CLOSED has no weight, and can be skipped as minus infinity is.
  static constexpr float OPEN = -1e9f, CLOSED = -1e30f;
  static constexpr int HEADS = S::BY_HEAD ? S::HEADS : 1;
  H heads;
  int keys, first = 0;  // which of its head's tokens the block starts with
  long long by_query = 0;

  INLINE float operator()(int head, int key) const { return key < keys ? entry(head, key) : -INFINITY; }

  INLINE float entry(int head, int key) const {
    const int own = S::BY_HEAD ? (S::QUERIES > 1 ? first : 0) + head : 0;
    return bias(heads.from(0, own / S::QUERIES, key).at + own % S::QUERIES * by_query);
  }

  INLINE bool any_head_above(float floor, int key) const {
    bool found = false;
    UNROLL for (int head = 0; head < HEADS; head++) found |= !((*this)(head, key) <= floor);
    return found;
  }

  // A boolean mask that differs between heads is read once, into a bit for each. Others are read again for each score.
  static constexpr int BITS = S::BY_HEAD && same<M, bool> ? 8 : 1;

  INLINE unsigned wanted_by(float floor, int key) const {
    if constexpr (BITS == 1) return any_head_above(floor, key);
    // No load depends on a test, so all are in flight at once.
    unsigned bits = 0;
    UNROLL for (int head = 0; head < HEADS; head++) bits |= (entry(head, min(key, keys - 1)) == 0.f) << head;
    return key < keys ? bits : 0;
  }

  // The largest entry that counts as masked. The whole block calls it.
  INLINE float floor() const {
    if constexpr (same<M, bf16>) {
      for (int first = threadIdx.x; first - (int)threadIdx.x < keys; first += 8 * blockDim.x) {
        bool open = false;
        UNROLL for (int i = 0; i < 8; i++) {
          bool all = true;
          UNROLL for (int head = 0; head < HEADS; head++) all &= (*this)(head, first + i * blockDim.x) > OPEN;
          open |= all;
        }
        if (__syncthreads_or(open)) return CLOSED;
      }
    }
    return -INFINITY;
  }
};

// The pointer as it is. Loads at constant offsets from it then share it, where each would get an address of its own.
template <class T> INLINE T* opaque(T* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

// One warp's softmax. A quad has the scores of its own head. Of the sums, a lane holds its quad's run in each slab of 64
// columns, for head 2 * place_in_quad() and the next: sums[slab][column / 2][column % 2 * 2 + head % 2].
template <class S> struct Softmax {
  using T = typename S::T;
  static constexpr int SPANS = (S::SIZE + 31) / 32, SLABS = (S::VALUE_SIZE + 63) / 64, OCTETS = S::KEYS / 8;
  // The registers hold a whole chunk of heads up to this size. Larger ones are loaded as they are needed.
  static constexpr bool AT_ONCE = S::SIZE <= 256 && S::VALUE_SIZE <= 256;
  float running_max = -INFINITY, denominator = 0.f, sums[SLABS][4][4] = {};

  // What the quad of the first or the second of those heads holds.
  static INLINE float of_summed_head(float own, int which) { return __shfl_sync(~0u, own, 4 * (2 * place_in_quad() + which)); }

  // Starts from a key that has this score and a value of zero.
  INLINE void start_with(float logit) { running_max = logit, denominator = place_in_quad() == 0; }

  // Takes in the chunk that starts at `keys` and `values`. Bit k of `live` says whether key k is to be read.
  INLINE void add(const Run* query, auto keys, auto values, unsigned live, const auto& score) {
    const int place = place_in_quad();
    Run k[OCTETS][SPANS], v[OCTETS][2][SLABS];
    const auto load_keys = [&](int octet) {
      const int key = 8 * octet + quad();
      const auto* row = opaque(keys.row(key) + 8 * place);
      UNROLL for (int span = 0; span < SPANS; span++) {
        k[octet][span] = stream_run<S::VECTOR>(row + 32 * span, live >> key & 1 && 32 * span + 8 * place < S::SIZE);
      }
    };
    const auto load_value = [&](int i, int slab) {
      const int key = 8 * (i / 2) + 2 * place + i % 2;
      const auto* row = opaque(values.row(key) + 8 * quad());
      v[i / 2][i % 2][slab] = stream_run<S::VECTOR>(row + 64 * slab, live >> key & 1 && 64 * slab + 8 * quad() < S::VALUE_SIZE);
    };
    if constexpr (AT_ONCE) {
      UNROLL for (int octet = 0; octet < OCTETS; octet++) load_keys(octet);
      UNROLL for (int i = 0; i < 2 * OCTETS; i++) {
        UNROLL for (int slab = 0; slab < SLABS; slab++) load_value(i, slab);
      }
      issue_loads();
    }

    float scores[OCTETS][2], highest = running_max;
    UNROLL for (int octet = 0; octet < OCTETS; octet++) {
      if constexpr (!AT_ONCE) load_keys(octet);
      // The product's upper rows are the first halves of the query's runs, and its lower rows the second halves.
      float firsts[4] = {}, seconds[4] = {};
      UNROLL for (int span = 0; span < SPANS; span++) {
        const Run q = 32 * span + 8 * place < S::SIZE ? query[4 * span + place] : Run{};
        mma<T>(firsts, q.words, q.words + 2, k[octet][span].words);
        mma<T>(seconds, q.words, q.words + 2, k[octet][span].words + 2);
      }
      UNROLL for (int i = 0; i < 2; i++) {
        const int key = 8 * octet + 2 * place + i;
        scores[octet][i] = live >> key & 1 ? score(firsts[i] + seconds[2 + i], key) : -INFINITY;
        highest = fmaxf(highest, scores[octet][i]);
      }
    }
    highest = reduce_lanes<4>([](float a, float b) { return fmaxf(a, b); }, highest);
    const float base = reference(highest), decay = exponential(running_max - base);
    unsigned weights[OCTETS];
    running_max = highest, denominator *= decay;
    UNROLL for (int octet = 0; octet < OCTETS; octet++) {
      const float first = exponential(scores[octet][0] - base), second = exponential(scores[octet][1] - base);
      denominator += first + second, weights[octet] = narrow_pair<T>(first, second);
    }
    // The values' columns are the product's rows, so that all 16 of those are of use.
    const float decays[] = {of_summed_head(decay, 0), of_summed_head(decay, 1)};
    UNROLL for (int slab = 0; slab < SLABS; slab++) {
      UNROLL for (int i = 0; i < 2 * OCTETS && !AT_ONCE; i++) load_value(i, slab);
      UNROLL for (int word = 0; word < 4; word++) {
        UNROLL for (int i = 0; i < 4; i++) sums[slab][word][i] *= decays[i % 2];
        UNROLL for (int octet = 0; octet < OCTETS; octet += 2) {
          const auto two_keys = [&](int o, int half) { return __byte_perm(v[o][0][slab].words[word], v[o][1][slab].words[word], half); };
          const unsigned even[] = {two_keys(octet, 0x5410), two_keys(octet + 1, 0x5410)};
          const unsigned odd[] = {two_keys(octet, 0x7632), two_keys(octet + 1, 0x7632)};
          mma<T>(sums[slab][word], even, odd, weights + octet);
        }
      }
    }
  }
};

// Where a block collects the partials of its share of the runs: run r of the heads goes to block r % CLUSTER.
// Each block sends one for each of its WARPS, or one for all.
template <class S, int WARPS = S::WARPS> struct Inbox {
  static constexpr int RUNS = S::HEADS * S::VALUE_SIZE / 8, OWN = (RUNS + S::CLUSTER - 1) / S::CLUSTER;
  static constexpr int COUNT = S::CLUSTER * WARPS, LANES = COUNT >= 16 ? 4 : 1;
  Partial received[OWN][COUNT];
  Mailbox<S::CLUSTER> mailbox;

  INLINE void open(int rank) { mailbox.open((RUNS - rank + S::CLUSTER - 1) / S::CLUSTER * COUNT * sizeof(Partial)); }

  INLINE void send(int run, int rank, const Partial& partial) {
    mailbox.send(received[run / S::CLUSTER][rank * WARPS + (WARPS > 1 ? threadIdx.x / 32 : 0)], run % S::CLUSTER, partial);
  }

  // `output` and `partials` point at the block's first head, and the partials of neighbouring runs lie `clusters` apart.
  INLINE void merge_into(int rank, auto output, Partial* partials, int clusters) {
    mailbox.await();
    UNROLL for (int first = 0; first < OWN * 8 * LANES; first += S::WARPS * 32) {
      const int item = (first + threadIdx.x) / LANES, own = item / 8, column = item % 8, run = own * S::CLUSTER + rank;
      const Partial whole = merge<LANES>(received[min(own, OWN - 1)], COUNT, column);
      if (run >= RUNS || threadIdx.x % LANES) continue;
      if (S::FINAL || clusters == 1) {
        store_quotient(output + (8 * run + column), whole);
      } else {
        Partial& to = partials[run * clusters];
        to.sums[column] = whole.sums[0];
        if (column == 0) to.running_max = whole.running_max, to.denominator = whole.denominator;
      }
    }
  }
};

// Merges the softmaxes of the cluster's warps.
template <class S>
INLINE void finish(Softmax<S>& softmax, Inbox<S>& inbox, int rank, auto output, Partial* partials, int clusters) {
  const float denominator = reduce_lanes<4>([](float a, float b) { return a + b; }, softmax.denominator);
  UNROLL for (int which = 0; which < 2; which++) {
    Partial partial = {{}, softmax.of_summed_head(softmax.running_max, which), softmax.of_summed_head(denominator, which)};
    UNROLL for (int slab = 0; slab < softmax.SLABS; slab++) {
      const int head = 2 * place_in_quad() + which, within = 8 * slab + quad();
      UNROLL for (int column = 0; column < 8; column++) partial.sums[column] = softmax.sums[slab][column / 2][column % 2 * 2 + which];
      if (head < S::HEADS && within < S::VALUE_SIZE / 8) inbox.send(head * (S::VALUE_SIZE / 8) + within, rank, partial);
    }
  }
  inbox.merge_into(rank, output, partials, clusters);
}

template <class T> struct Decode { int heads, tokens, splits; float scale; T* output; Partial* partials; long long mask_by_query; };

// Calls f(number, run) for each of the thread's runs of a head, which one of the warp's teams holds.
template <class T, class L> INLINE void for_each_run(const Values<T, L>& head, const auto& f) {
  UNROLL for (int i = 0; i < L::COUNT; i += 8) {
    const unsigned* words = head.words + i / 2;
    if (L::column(i) < L::WIDTH) f(L::column(i) / 8, Run{words[0], words[1], words[2], words[3]});
  }
}

// Stores a head that a team holds. `writes` is false for the threads of other teams.
template <class S> INLINE void store_row(const auto& head, auto* row, bool writes) {
  for_each_run(head, [&](int number, const Run& run) {
    UNROLL for (int i = 0; i < 8 && writes; i += S::VECTOR) write<2 * S::VECTOR>(run.words, 2 * i, row + 8 * number + i);
  });
}

// The parts make one head of the query and, with an index, one of the key and the value to be cached.
template <class S, class I>
INLINE void decode(auto call, auto score_stage, auto keys, auto values, auto masks, auto sinks, const I* index,
                   const auto& query, const auto& key, const auto& value) {
  __shared__ Run queries[S::HEADS][S::SIZE / 8];
  __shared__ Inbox<S> inbox;
  let_next_kernel_start();

  const int splits = S::FINAL ? S::CLUSTER : call.splits, split = blockIdx.x % splits;
  const int warp = threadIdx.x / 32, team = threadIdx.x / S::TEAM, own_head = min(quad(), S::HEADS - 1);
  const unsigned first_head = blockIdx.x / splits * S::HEADS;  // counted through the whole batch
  const int batch = first_head / call.heads, head = first_head % call.heads;
  keys = keys.from(batch, head / S::GROUP), values = values.from(batch, head / S::GROUP);
  const Mask<S, decltype(masks)> mask = {masks.from(batch, head / S::QUERIES), call.tokens, head % S::QUERIES, call.mask_by_query};

  // The i-th BITS of a lane's answer: who wants its key in the warp's i-th chunk from `start`?
  constexpr int BITS = decltype(mask)::BITS, ANY = (1 << BITS) - 1;
  const int stride = splits * S::WARPS * S::KEYS, first_key = (warp * splits + split) * S::KEYS;
  const int own_key = threadIdx.x % S::KEYS;
  const auto look_ahead = [&](int start, float floor) {
    auto bits = [] { if constexpr (BITS * S::AHEAD > 32) return 0ull; else return 0u; }();
    UNROLL for (int i = 0; i < S::AHEAD; i++) bits |= (decltype(bits))mask.wanted_by(floor, start + i * stride + own_key) << BITS * i;
    return bits;
  };

  const auto placed_query = query.prefetch(first_head + min(team, S::HEADS - 1), false, true);
  // The block's last teams take a new token each.
  const int from_last = S::WARPS * 32 / S::TEAM - 1 - team, own_token = min(from_last, S::QUERIES - 1);
  const auto placed_key = key.prefetch(first_head / S::GROUP * S::QUERIES + own_token, false, true);
  const auto placed_value = value.prefetch(first_head / S::GROUP * S::QUERIES + own_token, false, true);
  // The mask may not be final yet, but a wrong guess only fetches the wrong rows.
  const auto guess = look_ahead(first_key, mask.CLOSED);
  UNROLL for (int i = 0; i < S::FETCHED; i++) {
    UNROLL for (int column = 0; (column < S::SIZE || column < S::VALUE_SIZE) && guess >> BITS * i & ANY; column += 64) {
      if (column < S::SIZE) prefetch_line(keys.row(first_key + i * stride + own_key) + column);
      if (column < S::VALUE_SIZE) prefetch_line(values.row(first_key + i * stride + own_key) + column);
    }
  }
  inbox.open(split % S::CLUSTER);
  wait_for_previous_kernel(keys.at, values.at);

  const auto loaded_query = placed_query.load();
  const auto loaded_key = placed_key.load();
  const auto loaded_value = placed_value.load();
  long long position = 0;
  if constexpr (!same<I, None>) position = *(const volatile I*)(index + threadIdx.x % 32 % S::QUERIES);
  const float sink = bias(sinks.from(0, (head + own_head) / S::QUERIES).at), floor = mask.floor();
  auto wanted = look_ahead(first_key, floor);
  issue_loads();

  Softmax<S> softmax;
  if (!same<typename decltype(sinks)::Element, None> && split == 0 && warp == 0) softmax.start_with(sink);
  if (warp * 32 < S::HEADS * S::TEAM) {
    for_each_run(loaded_query.compute(), [&](int number, const Run& run) {
      if (team < S::HEADS) queries[team][number] = run;
    });
  }
  if constexpr (!same<I, None>) {
    position += position < 0 ? call.tokens : 0;
    const bool outside = position < 0 || position >= call.tokens;
    const int row = S::QUERIES > 1 ? __shfl_sync(~0u, (int)position, own_token) : (int)position;
    // No block reads a row but those that write it.
    const bool writes = from_last < S::QUERIES && row / S::KEYS % splits == split;
    if (__any_sync(~0u, outside)) {
      softmax.denominator = INFINITY - INFINITY;
    } else if (__any_sync(~0u, writes)) {
      const auto new_key = loaded_key.compute();
      const auto new_value = loaded_value.compute();
      store_row<S>(new_key, keys.row(row), writes), store_row<S>(new_value, values.row(row), writes);
    }
  }
  __syncthreads();

  _Pragma("unroll 1") for (int start = first_key, i = 0; start < call.tokens; start += stride, i++) {
    if (i == S::AHEAD) wanted = look_ahead(start, floor), i = 0;
    const unsigned live = __ballot_sync(~0u, (wanted >> BITS * i & ANY) != 0);
    if (!live) continue;
    unsigned own_live = live;
    UNROLL for (int head = 0; head < S::HEADS && BITS > 1; head++) {
      const unsigned seen = __ballot_sync(~0u, wanted >> (BITS * i + head) & 1);
      if (head == own_head) own_live = seen;
    }
    softmax.add(queries[own_head], keys.from(0, 0, start), values.from(0, 0, start), live, [&](float dot, int key) {
      float scale = call.scale;
      if constexpr (!is_none<decltype(score_stage)>) dot = score_stage(dot * scale), scale = 1.f;
      if constexpr (sizeof(*masks.at) == 1 && !S::BY_HEAD) return dot * scale;
      if constexpr (BITS > 1) return own_live >> key & 1 ? dot * scale : -INFINITY;
      const float added = mask(own_head, start + key);
      return added == -INFINITY ? added : fmaf(dot, scale, added);
    });
  }

  const int clusters = splits / S::CLUSTER;
  Partial* partials = call.partials + (long long)first_head * (S::VALUE_SIZE / 8) * clusters + split / S::CLUSTER;
  finish(softmax, inbox, split % S::CLUSTER, Output<S>{call.output, (long long)first_head * S::VALUE_SIZE, call.heads}, partials, clusters);
}
