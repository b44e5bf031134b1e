// Decoding where the values are also part of the keys, as in latent attention. They are wide and many heads share
// them, so the warps of a block share out their columns, 64 each, and read them once for both products.
//
// The keys are dealt out to the `splits` blocks 16 at a time, and a block takes KEYS of them in a round. S is as in
// attention.cuh, with up to 16 HEADS, which are the rows of the MMA.

// A warp's matrix of 8 by 8 halves, a row to a quad, transposed.
INLINE unsigned transposed(unsigned pair) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// One block's softmax. A warp holds the sums of its columns for all heads, and the statistics of every WARPS-th head.
template <class S> struct LatentSoftmax {
  using T = typename S::T;
  static constexpr int SPANS = (S::SIZE + 31) / 32, OCTETS = S::KEYS / 8, WORDS = S::KEYS / 32;
  static constexpr int HALVES = (S::HEADS + 7) / 8, OWN = (S::HEADS + S::WARPS - 1) / S::WARPS;

  // The rows are padded, so that quads use different banks.
  struct Shared {
    Run queries[S::HEADS][S::SIZE / 8];
    float2 dots[S::WARPS][S::HEADS][S::KEYS / 2 + 4];
    unsigned weights[S::HEADS][S::KEYS / 2 + 4];
    float decay[S::HEADS], running_max[S::HEADS], denominator[S::HEADS];
  };

  Shared& shared;
  int splits;
  Run value_query[2][2] = {};
  float running_max[OWN], denominator[OWN], sums[2][4][4] = {};

  static INLINE int warp() { return threadIdx.x / 32; }
  static INLINE int column(int span) { return 64 * warp() + 32 * span + 8 * place_in_quad(); }
  // The head in the quad's upper or lower row of the MMA, and the i-th whose statistics the warp keeps.
  static INLINE int row(int half) { return min(8 * half + quad(), S::HEADS - 1); }
  static INLINE int own_head(int i) { return min(i * S::WARPS + warp(), S::HEADS - 1); }

  // How far the key in this slot of a round lies from the round's first.
  INLINE int key_in(int slot) const { return slot / 16 * 16 * splits + slot % 16; }

  // Takes in the round that starts at `keys` and `values`. Bit i of a lane's `own` says whether its key in the i-th 32
  // slots is to be read. The whole block calls it, with the same bits in every warp.
  INLINE void add(auto keys, auto values, unsigned own, const auto& mask, const auto& score) {
    const int lane = threadIdx.x % 32, place = place_in_quad();
    if (!__any_sync(~0u, own)) return;
    unsigned live[WORDS];
    UNROLL for (int word = 0; word < WORDS; word++) live[word] = __ballot_sync(~0u, own >> word & 1);
    const auto is_idle = [&](int octet) { return !(live[octet / 4] >> octet % 4 / 2 * 16 & 0xffff); };
    Run v[OCTETS][2], k[(OCTETS + S::WARPS - 1) / S::WARPS][SPANS] = {};
    UNROLL for (int octet = 0; octet < OCTETS; octet++) {
      const int key = key_in(8 * octet) + quad();
      const bool wanted = live[octet / 4] >> (octet % 4 * 8 + quad()) & 1;
      UNROLL for (int span = 0; span < 2; span++) {
        v[octet][span] = stream_run<S::VECTOR>(values.row(key) + column(span), wanted && column(span) < S::VALUE_SIZE);
      }
    }
    // The keys proper are narrow, so a warp takes all the columns of some of them.
    UNROLL for (int first = 0; first < OCTETS; first += S::WARPS) {
      const int slot = 8 * (first + warp()) + quad();
      const bool wanted = __shfl_sync(~0u, own, slot % 32) >> slot / 32 & 1;
      UNROLL for (int span = 0; span < SPANS; span++) {
        const int at = 32 * span + 8 * place;
        k[first / S::WARPS][span] = stream_run<S::VECTOR>(keys.row(key_in(slot)) + at, wanted && at < S::SIZE);
      }
    }
    float added[OWN][WORDS];
    UNROLL for (int i = 0; i < OWN * WORDS; i++) added[i / WORDS][i % WORDS] = mask(own_head(i / WORDS), key_in(i % WORDS * 32 + lane));
    issue_loads();

    UNROLL for (int octet = 0; octet < OCTETS; octet++) {
      if (is_idle(octet)) continue;
      float dots[4] = {};
      UNROLL for (int span = 0; span < 2; span++) multiply_runs<T>(dots, value_query[0][span], value_query[1][span], v[octet][span]);
      if (octet % S::WARPS == warp()) {
        UNROLL for (int span = 0; span < SPANS; span++) {
          const int run = 4 * span + place;
          const auto query = [&](int half) { return half < HALVES && run < S::SIZE / 8 ? shared.queries[row(half)][run] : Run{}; };
          multiply_runs<T>(dots, query(0), query(1), k[octet / S::WARPS][span]);
        }
      }
      UNROLL for (int half = 0; half < HALVES; half++) {
        if (8 * half + quad() < S::HEADS) shared.dots[warp()][row(half)][4 * octet + place] = {dots[2 * half], dots[2 * half + 1]};
      }
    }
    __syncthreads();

    UNROLL for (int i = 0; i < OWN; i++) {
      if (i * S::WARPS + warp() >= S::HEADS) continue;
      float scores[WORDS], highest = running_max[i];
      UNROLL for (int word = 0; word < WORDS; word++) {
        float dot = 0.f;
        UNROLL for (int from = 0; from < S::WARPS; from++) dot += ((const float*)shared.dots[from][own_head(i)])[32 * word + lane];
        const bool seen = own >> word & 1 && added[i][word] != -INFINITY;
        scores[word] = seen ? score(dot) + added[i][word] : -INFINITY;
        highest = fmaxf(highest, scores[word]);
      }
      highest = reduce_lanes<32>([](float a, float b) { return fmaxf(a, b); }, highest);
      const float base = reference(highest), decay = exponential(running_max[i] - base);
      running_max[i] = highest, denominator[i] *= decay;
      if (lane == 0) shared.decay[own_head(i)] = decay;
      UNROLL for (int word = 0; word < WORDS; word++) {
        const float weight = exponential(scores[word] - base);
        denominator[i] += weight;
        ((unsigned short*)shared.weights[own_head(i)])[32 * word + lane] = narrow_pair<T>(weight, 0.f);
      }
    }
    __syncthreads();

    UNROLL for (int half = 0; half < HALVES; half++) {
      const float decay = shared.decay[row(half)];
      UNROLL for (int i = 0; i < 16; i++) sums[i / 8][i / 2 % 4][2 * half + i % 2] *= decay;
    }
    UNROLL for (int octet = 0; octet < OCTETS; octet += 2) {
      if (is_idle(octet)) continue;
      unsigned weights[2][2] = {};
      UNROLL for (int i = 0; i < 2 * HALVES; i++) weights[i / 2][i % 2] = shared.weights[row(i / 2)][4 * (octet + i % 2) + place];
      // Word j of the runs gives a lane columns 2 * j and the next of its own run.
      UNROLL for (int i = 0; i < 8; i++) {
        const unsigned columns[] = {transposed(v[octet][i / 4].words[i % 4]), transposed(v[octet + 1][i / 4].words[i % 4])};
        mma<T>(sums[i / 4][i % 4], weights[0], weights[1], columns);
      }
    }
  }

  // Calls f(run, partial) for each of the thread's runs, counted through the block's heads.
  INLINE void hand_over(const auto& f) {
    UNROLL for (int i = 0; i < OWN; i++) {
      const float total = reduce_lanes<32>([](float a, float b) { return a + b; }, denominator[i]);
      if (threadIdx.x % 32 || i * S::WARPS + warp() >= S::HEADS) continue;
      shared.running_max[own_head(i)] = running_max[i], shared.denominator[own_head(i)] = total;
    }
    __syncthreads();
    UNROLL for (int i = 0; i < 2 * HALVES; i++) {
      const int half = i / 2, span = i % 2;
      Partial partial = {{}, shared.running_max[row(half)], shared.denominator[row(half)]};
      UNROLL for (int j = 0; j < 8; j++) partial.sums[j] = sums[span][j / 2][2 * half + j % 2];
      if (8 * half + quad() < S::HEADS && column(span) < S::VALUE_SIZE) f((row(half) * S::VALUE_SIZE + column(span)) / 8, partial);
    }
  }
};

// As `decode`, but that the whole block takes the fresh value through its stages.
template <class S, class I>
INLINE void decode_latent(auto call, auto score_stage, auto keys, auto values, auto masks, auto sinks, const I* index,
                          const auto& query, const auto& key, const auto& value, auto value_queries) {
  using Softmax = LatentSoftmax<S>;
  constexpr int WORDS = Softmax::WORDS;
  __shared__ typename Softmax::Shared shared;
  __shared__ Inbox<S, 1> inbox;  // it takes no memory unless there is a cluster to use it
  let_next_kernel_start();

  const int splits = S::FINAL ? S::CLUSTER : call.splits, split = blockIdx.x % splits, rank = split % S::CLUSTER;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, team = threadIdx.x / S::TEAM;
  const unsigned first_head = blockIdx.x / splits * S::HEADS;  // counted through the whole batch
  const int batch = first_head / call.heads, head = first_head % call.heads;
  keys = keys.from(batch, head / S::GROUP), values = values.from(batch, head / S::GROUP);
  const Mask<S, decltype(masks)> mask = {masks.from(batch, head), call.tokens};
  Softmax softmax = {shared, splits};

  // Bit i of a lane's answer: is its key wanted in the i-th 32 slots from `start`?
  const int first_key = 16 * split;
  const auto look_ahead = [&](int start, float floor) {
    unsigned bits = 0;
    UNROLL for (int i = 0; i < S::AHEAD * WORDS; i++) bits |= mask.any_head_above(floor, start + softmax.key_in(32 * i + lane)) << i;
    return bits;
  };

  const auto placed_query = query.prefetch(first_head + min(team, S::HEADS - 1), false, true);
  const auto placed_key = key.prefetch(first_head / S::GROUP, false, true);
  const auto placed_value = value.prefetch(first_head / S::GROUP, false, true);
  const unsigned guess = look_ahead(first_key, mask.CLOSED);
  UNROLL for (int i = 0; i < S::FETCHED * WORDS; i++) {
    const int at = first_key + softmax.key_in(32 * i + lane);
    if (guess >> i & 1 && 64 * warp < S::VALUE_SIZE) prefetch_line(values.row(at) + 64 * warp);
    if (guess >> i & 1 && 64 * warp < S::SIZE) prefetch_line(keys.row(at) + 64 * warp);
  }
  if constexpr (S::CLUSTER > 1) inbox.open(rank);
  wait_for_previous_kernel(keys.at, values.at);

  const auto loaded_query = placed_query.load();
  const auto loaded_key = placed_key.load();
  const auto loaded_value = placed_value.load();
  long long position = 0;
  if constexpr (!same<I, None>) position = *(const volatile I*)index;
  UNROLL for (int i = 0; i < 2 * softmax.HALVES; i++) {
    const int column = softmax.column(i % 2);
    const auto* row = value_queries.from(batch, head + softmax.row(i / 2)).at;
    softmax.value_query[i / 2][i % 2] = load_run<S::VECTOR>(row + column, column < S::VALUE_SIZE);
  }
  const bool has_sink = !same<typename decltype(sinks)::Element, None> && split == 0;
  UNROLL for (int i = 0; i < softmax.OWN; i++) {
    softmax.running_max[i] = has_sink ? bias(sinks.from(0, head + softmax.own_head(i)).at) : -INFINITY;
    softmax.denominator[i] = has_sink && lane == 0;
  }
  const float floor = mask.floor();
  unsigned wanted = look_ahead(first_key, floor);
  issue_loads();

  if (warp * 32 < S::HEADS * S::TEAM) {
    for_each_run(loaded_query.compute(), [&](int number, const Run& run) {
      if (team < S::HEADS) shared.queries[team][number] = run;
    });
  }
  if constexpr (!same<I, None>) {
    position += position < 0 ? call.tokens : 0;
    if (position < 0 || position >= call.tokens) {
      UNROLL for (float& denominator : softmax.denominator) denominator = INFINITY - INFINITY;
    } else if ((int)position / 16 % splits == split) {
      // No block reads this row but those that write it.
      if (warp == S::WARPS - 1) store_row<S>(loaded_key.compute(), keys.row(position), lane < S::TEAM);
      store_row<S>(loaded_value.compute(), values.row(position), true);
    }
  }
  __syncthreads();

  _Pragma("unroll 1") for (int start = first_key, i = 0; start < call.tokens; start += splits * S::KEYS, i++) {
    if (i == S::AHEAD) wanted = look_ahead(start, floor), i = 0;
    const unsigned live = wanted >> i * WORDS & (1 << WORDS) - 1;
    const auto added = [&](int own, int key) { return sizeof(*masks.at) == 1 && !S::BY_HEAD ? 0.f : mask(own, start + key); };
    softmax.add(keys.from(0, 0, start), values.from(0, 0, start), live, added, [&](float dot) {
      if constexpr (is_none<decltype(score_stage)>) return dot * call.scale;
      else return score_stage(dot * call.scale);
    });
  }

  const int clusters = splits / S::CLUSTER;
  Partial* partials = call.partials + (long long)first_head * (S::VALUE_SIZE / 8) * clusters + split / S::CLUSTER;
  auto* output = call.output + (long long)first_head * S::VALUE_SIZE;
  softmax.hand_over([&](int run, const Partial& partial) {
    if constexpr (S::CLUSTER > 1) {
      inbox.send(run, rank, partial);
    } else if constexpr (S::FINAL) {
      UNROLL for (int i = 0; i < 8; i++) store_quotient(output + 8 * run + i, {{partial.sums[i]}, 0.f, partial.denominator});
    } else {
      partials[run * clusters] = partial;
    }
  });
  if constexpr (S::CLUSTER > 1) inbox.merge_into(rank, output, partials, clusters);
}
