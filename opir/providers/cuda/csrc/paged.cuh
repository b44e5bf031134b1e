// The decoding skeleton on a paged cache. The softmax and the merging are those of attention.cuh.
//
// The lengths lie in memory, so each block works out its own job. A sequence's new tokens are cut into tiles of QUERIES.
// A tile's keys are dealt out to one cluster or, for a sequence that is long beside the others, to several, whose results
// `merge_pieces` then merges. A job is one such piece of one tile; it has a cluster for each HEADS of the tile's heads.
//
// Beside attention.cuh's, the shape S has PAGE, the tokens in a page, and Tiling's GUESSES.

template <class T> struct Strided {
  const T* at;
  long long step;
  // What is read before the wait must stay out of L1, where it would be found again.
  template <bool EARLY> INLINE T get(long long i) const {
    if constexpr (EARLY) return *(const volatile T*)(at + i * step);
    else return at[i * step];
  }
};

struct Batch {
  Strided<int> starts, lengths, tables;
  long long table_stride;
  int tokens, heads, sequences, pages, capacity, window;
  int pieces, jobs;  // how many pieces the batch's keys should make, and how many jobs the launch has
};

// The new tokens of one sequence. Numbers -1 and `sequences` are the padding before and after all others.
struct Sequence { int number, start, end, length; };

template <bool EARLY> INLINE Sequence sequence(const Batch& batch, int number) {
  const auto bound = [&](int i) {
    return i < 0 ? 0 : i > batch.sequences ? batch.tokens : min(max(batch.starts.get<EARLY>(i), 0), batch.tokens);
  };
  const int start = bound(number), end = max(bound(number + 1), start);
  const int length = number >= 0 && number < batch.sequences ? batch.lengths.get<EARLY>(number) : 0;
  return {number, start, end, max(length, 0)};
}

struct Job {
  Sequence sequence;
  int token, piece, pieces;  // `token` is the tile's first. With no pieces, the block has no job.
};

// Each warp finds the same answer for itself. `read` gives the sequence of a number.
template <class S> INLINE Job find_job(const Batch& batch, int wanted, const auto& read) {
  const auto tiles = [](const Sequence& s) { return (s.end - s.start + S::QUERIES - 1) / S::QUERIES; };
  const auto keys = [&](const Sequence& s) { return min(s.length, batch.window); };
  const int lane = threadIdx.x % 32, last = S::GUESSES ? 0 : batch.sequences;
  float pieces_per_key = 0.f;
  if constexpr (!S::FINAL) {
    float total = 0.f;
    _Pragma("unroll 4") for (int first = -1; first <= last; first += 32) {
      const Sequence own = read(first + lane);
      total += (float)tiles(own) * keys(own);
    }
    pieces_per_key = __fdividef(batch.pieces, fmaxf(reduce_lanes<32>([](float a, float b) { return a + b; }, total), 1.f));
  }
  Job job = {};
  _Pragma("unroll 2") for (int first = -1; first <= last; first += 32) {
    const Sequence own = read(first + lane);
    // Rounding up would start a second wave of blocks.
    const int most = keys(own) / (S::CLUSTER * S::WARPS * S::KEYS);
    const int pieces = S::FINAL ? 1 : max(min((int)(keys(own) * pieces_per_key + 0.1f), most), 1), count = tiles(own) * pieces;
    int through = count;
    UNROLL for (int step = 1; step < 32; step *= 2) {
      const int before = __shfl_up_sync(~0u, through, step);
      through += lane >= step ? before : 0;
    }
    const unsigned place = wanted - (through - count);
    if (place < count) job = {own, own.start + (int)place / pieces * S::QUERIES, (int)place % pieces, pieces};
    wanted -= __shfl_sync(~0u, through, 31);
  }
  const int finder = __ffs(__ballot_sync(~0u, job.pieces)) - 1;
  UNROLL for (int i = 0; i < sizeof(Job) / 4; i++) ((int*)&job)[i] = __shfl_sync(~0u, ((int*)&job)[i], finder);
  return job;
}

// The pages that hold the chunk from `start` on.
template <class S> struct Pages {
  static constexpr int COUNT = S::PAGE % S::KEYS == 0 ? 1 : S::KEYS % S::PAGE == 0 ? S::KEYS / S::PAGE : (S::KEYS - 2) / S::PAGE + 2;
  int numbers[COUNT];
  unsigned start;

  INLINE bool inside(int limit) const {
    bool all = true;
    UNROLL for (int number : numbers) all &= (unsigned)number < (unsigned)limit;
    return all;
  }
};

// One head of a cache, from a chunk's first key on.
template <class S, class H> struct PagedRows {
  H heads;
  Pages<S> pages;

  INLINE auto* row(int key) const {
    const unsigned offset = pages.start % S::PAGE + key;
    int number = pages.numbers[0];
    UNROLL for (int i = 1; i < pages.COUNT; i++) number = offset >= i * S::PAGE ? pages.numbers[i] : number;
    return heads.from(number, 0, pages.COUNT == 1 ? offset : offset % S::PAGE).at;
  }
};

// The keys that some token of a job's tile sees, and the chunks of them that this warp takes.
template <class S> struct Share {
  Strided<int> table;
  int low, high, first, stride;

  INLINE Share(const Batch& batch, const Job& job, int rank) {
    const Sequence& own = job.sequence;
    const int position = min(own.length, batch.capacity) - (own.end - job.token), splits = job.pieces * S::CLUSTER;
    table = {batch.tables.at + own.number * batch.table_stride, batch.tables.step};
    low = max(position + 1, batch.window) - batch.window, high = position + min(S::QUERIES, own.end - job.token);
    first = (low / S::KEYS + threadIdx.x / 32 * splits + job.piece * S::CLUSTER + rank) * S::KEYS;
    stride = splits * S::WARPS * S::KEYS;
  }

  INLINE bool has(int key) const { return key >= low && key < high; }

  // A page that holds none of these keys counts as page 0, and its entry is not read.
  template <bool EARLY> INLINE Pages<S> pages(unsigned start) const {
    Pages<S> found = {{}, start};
    UNROLL for (int i = 0; i < found.COUNT; i++) {
      const int entry = start / S::PAGE + i, from = max(entry * S::PAGE, (int)start);
      if (from < min(high, (int)start + S::KEYS) && (entry + 1) * S::PAGE > low) found.numbers[i] = table.template get<EARLY>(entry);
    }
    return found;
  }
};

// The result for a block's heads. Rows past the tile's last token repeat that token.
template <class S> struct TileOutput {
  typename S::T* at;
  int heads, last;

  INLINE auto* operator+(int offset) const {
    const int row = offset / S::VALUE_SIZE;
    return at + (min(row % S::QUERIES, last) * heads + row / S::QUERIES) * S::VALUE_SIZE + offset % S::VALUE_SIZE;
  }
};

// Where a token's partial results lie: its tile's first job, the number of its pieces, and its place in the tile.
struct __align__(16) Pieces { int job, count, place, unused; };

// The workspace holds the `Pieces` of each token, and then the partials of each job.
template <class S> INLINE Partial* partials_of(const Batch& batch, Pieces* workspace, int job, int count, int head) {
  return (Partial*)(workspace + batch.tokens) + ((long long)job * batch.heads + head * count) * (S::QUERIES * S::VALUE_SIZE / 8);
}

template <class S> INLINE void merge_pieces(const Batch& batch, typename S::T* output, Pieces* workspace) {
  constexpr int MERGED = 7;
  let_next_kernel_start();
  const long long element = (long long)blockIdx.x * blockDim.x + threadIdx.x, row = element / S::VALUE_SIZE;
  const int token = row / batch.heads, head = row % batch.heads, column = element % S::VALUE_SIZE;
  wait_for_previous_kernel(workspace);
  if (token >= batch.tokens) return;
  const Pieces own = workspace[token];
  // If the sequences overlap or run backwards, a token may have had no job.
  if (own.count <= 1 || own.job < 0 || own.count > batch.jobs - own.job) return;
  const int run = ((unsigned)own.place % S::QUERIES * S::VALUE_SIZE + column) / 8;
  const Partial* partials = partials_of<S>(batch, workspace, own.job, own.count, head) + run * own.count;
  // A few at a time, so that all their loads are in flight at once.
  Partial few[MERGED + 1];
  few[MERGED] = {{}, -INFINITY};
  for (int first = 0; first < own.count; first += MERGED) {
    UNROLL for (int i = 0; i < MERGED; i++) {
      const Partial& from = partials[min(first + i, own.count - 1)];
      few[i] = {{from.sums[column % 8]}, from.running_max, from.denominator};
      if (first + i >= own.count) few[i] = {{}, -INFINITY};
    }
    few[MERGED] = merge<1>(few, MERGED + 1, 0);
  }
  store_quotient(output + element, few[MERGED]);
}

// To `query`, a token is what a batch is to dense heads. To `keys` and `values`, a page is.
template <class S>
INLINE void decode_paged(const Batch& batch, float scale, auto score_stage, auto query, auto keys, auto values, auto sinks,
                         typename S::T* output, Pieces* workspace) {
  __shared__ Run queries[S::HEADS][S::SIZE / 8];
  __shared__ Inbox<S> inbox;
  let_next_kernel_start();

  constexpr int HEADS = S::HEADS / S::QUERIES;
  const int rank = blockIdx.x % S::CLUSTER, clusters = batch.heads / HEADS, own_row = min(quad(), S::HEADS - 1);
  const int head = blockIdx.x / S::CLUSTER % clusters * HEADS, number = blockIdx.x / S::CLUSTER / clusters;
  const int own_key = threadIdx.x % S::KEYS, lane = threadIdx.x % 32;
  keys = keys.from(0, head / S::GROUP), values = values.from(0, head / S::GROUP);
  using Keys = PagedRows<S, decltype(keys)>;
  using Values = PagedRows<S, decltype(values)>;

  Job job = {};
  Share<S> share(batch, job, rank);
  // The lengths and the tables may not be final yet. So the job is a guess, which is checked after the wait.
  Sequence guess = {};
  if constexpr (S::GUESSES) {
    guess = sequence<true>(batch, lane - 1);
    job = find_job<S>(batch, number, [&](int) { return guess; }), share = Share<S>(batch, job, rank);
    const Pages<S> pages = share.template pages<true>(share.first);
    if (share.has(share.first + own_key) && pages.inside(batch.pages)) {
      UNROLL for (int at = 0; at < S::SIZE; at += 64) prefetch_line(Keys{keys, pages}.row(own_key) + at);
      UNROLL for (int at = 0; at < S::VALUE_SIZE; at += 64) prefetch_line(Values{values, pages}.row(own_key) + at);
    }
  }
  inbox.open(rank);
  wait_for_previous_kernel(keys.at, values.at);

  constexpr int RUNS = S::HEADS * S::SIZE / 8, THREADS = 32 * S::WARPS;
  const float sink = bias(sinks.from(0, head + own_row / S::QUERIES).at);
  const Sequence actual = S::GUESSES ? sequence<false>(batch, lane - 1) : guess;
  Pages<S> next;
  Run own_runs[(RUNS + THREADS - 1) / THREADS];
  int last;
  _Pragma("unroll 1") for (bool guessed = S::GUESSES;; guessed = false) {
    if (!guessed) {
      job = find_job<S>(batch, number, [&](int own) { return sequence<false>(batch, own); });
      share = Share<S>(batch, job, rank);
    }
    last = min(S::QUERIES, job.sequence.end - job.token) - 1;
    next = share.template pages<false>(share.first);
    UNROLL for (int first = 0; first < RUNS; first += THREADS) {
      const int run = first + threadIdx.x, row = run / (S::SIZE / 8);
      const auto* from = query.from(job.token + min(row % S::QUERIES, last), head + row / S::QUERIES).at;
      own_runs[first / THREADS] = load_run<S::VECTOR>(from + run % (S::SIZE / 8) * 8, job.pieces && run < RUNS);
    }
    if (!guessed || __all_sync(~0u, actual.start == guess.start && actual.end == guess.end && actual.length == guess.length)) break;
  }
  if (!job.pieces || job.pieces > batch.jobs - (number - job.piece)) return;
  UNROLL for (int first = 0; first < RUNS; first += THREADS) {
    if (first + threadIdx.x < RUNS) (&queries[0][0])[first + threadIdx.x] = own_runs[first / THREADS];
  }
  if (!S::FINAL && head == 0 && rank == 0 && job.piece == 0 && threadIdx.x <= last) {
    workspace[job.token + threadIdx.x] = {number, job.pieces, (int)threadIdx.x};
  }
  Softmax<S> softmax;
  if (!same<typename decltype(sinks)::Element, None> && job.piece == 0 && rank == 0 && threadIdx.x < 32) softmax.start_with(sink);
  const int position = share.high - 1 - last + min(own_row % S::QUERIES, last);
  bool lost = job.sequence.length > batch.capacity;
  __syncthreads();

  _Pragma("unroll 1") for (int start = share.first; start < share.high; start += share.stride) {
    const Pages<S> pages = next;
    next = share.template pages<false>(start + share.stride);
    const bool inside = pages.inside(batch.pages);
    const unsigned live = __ballot_sync(~0u, inside && share.has(start + own_key));
    lost |= !inside;
    softmax.add(queries[own_row], Keys{keys, pages}, Values{values, pages}, live, [&](float dot, int key) {
      float score = dot * scale;
      if constexpr (!is_none<decltype(score_stage)>) score = score_stage(score);
      return S::QUERIES == 1 || (unsigned)(position - start - key) < (unsigned)batch.window ? score : -INFINITY;
    });
  }
  if (lost) softmax.denominator = INFINITY - INFINITY;

  Partial* partials = partials_of<S>(batch, workspace, number - job.piece, job.pieces, head) + job.piece;
  const TileOutput<S> result = {output + ((long long)job.token * batch.heads + head) * S::VALUE_SIZE, batch.heads, last};
  finish(softmax, inbox, rank, result, partials, job.pieces);
}
