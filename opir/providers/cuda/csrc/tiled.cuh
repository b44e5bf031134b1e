// Many rows times a packed weight, which is decoded in registers. Needs sm_90a.
//
// A block makes ROWS by COLUMNS of the result, 128 of K at a step. One warpgroup loads the steps into a ring of
// buffers, and two multiply. The tensor cores take only their first factor from registers, so that is the weight, in
// TILES of 64 outputs for each warpgroup, and the sums come out transposed. The blocks of a cluster share out K.

template <class S, class Format, class Scale, class Zero, class Bias> struct TiledProduct {
  using T = typename S::T;
  static constexpr int STEP = 128, COLUMNS = 128 * S::TILES, MULTIPLIERS = 256;
  static constexpr int CODE_BYTES = STEP * Format::BITS / 8, WORDS = Format::BITS / 4;
  // A loader that was more than a lap ahead would mistake a barrier's phase.
  static constexpr int LOADERS = S::BUFFERS < 4 ? S::BUFFERS : 4;

  struct __align__(1024) Buffer {
    T x[2][S::ROWS][64];
    unsigned char codes[COLUMNS * CODE_BYTES];
    Scale scales[S::SCALES][COLUMNS];
    Zero zeros[S::SCALES][COLUMNS];
  };
  union Shared {
    Buffer ring[S::BUFFERS];
    float sums[S::ROWS][COLUMNS + 4];
  };
  static_assert(S::BUFFERS >= 2 && sizeof(Shared) + 1024 <= S::SHARED_BYTES);

  const TensorMap &x, &codes;
  Grid<Scale> scales;
  Grid<Zero> zeros;
  Grid<Bias> bias;
  T* out;
  int rows, n, k;

  // A block's share of the work.
  struct Share { int rank, row, column, first_step, steps; };

  INLINE void run() const {
    extern __shared__ unsigned char memory[];
    __shared__ Barrier full[S::BUFFERS], empty[S::BUFFERS];
    Shared& shared = *(Shared*)(memory + (-shared_address(memory) & 1023));
    // Neighbouring clusters take the same weights, which then meet in L2.
    const int rank = blockIdx.x % S::CLUSTER, tile = blockIdx.x / S::CLUSTER, down = (rows + S::ROWS - 1) / S::ROWS;
    const int steps = (k + STEP - 1) / STEP, first = steps * rank / S::CLUSTER;
    const Share own{rank, tile % down * S::ROWS, tile / down * COLUMNS, first, steps * (rank + 1) / S::CLUSTER - first};
    if (threadIdx.x == 0) {
      // Every thread that touches a buffer arrives for itself, which is an order that compute-sanitizer can follow.
      UNROLL for (int i = 0; i < S::BUFFERS; i++) full[i].open(1 + 32), empty[i].open(MULTIPLIERS);
      asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
    }
    __syncthreads();
    let_next_kernel_start();
    wait_for_previous_kernel(out);
    // The shuffle tells the compiler that a warp takes one branch. The loaders give registers to the others.
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (warp >= MULTIPLIERS / 32) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(S::RESIDENT == 1 ? 72 : 48));
      if (warp % 4 < LOADERS) load(own, warp % 4, shared, full, empty);
    } else {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(S::RESIDENT == 1 ? 216 : 96));
      multiply(own, shared, full, empty);
      store(own, shared);
    }
  }

  // The warps take the steps in turn, so that each has several steps' time to fetch its scales.
  INLINE void load(const Share& own, int warp, Shared& shared, Barrier* full, Barrier* empty) const {
    const int lane = threadIdx.x % 32;
    _Pragma("unroll 1") for (int step = warp; step < own.steps; step += LOADERS) {
      const int slot = step % S::BUFFERS, start = (own.first_step + step) * STEP;
      Scale scale[COLUMNS / 32][S::SCALES];
      Zero zero[COLUMNS / 32][S::SCALES];
      UNROLL for (int i = 0; i < COLUMNS / 32; i++) {
        UNROLL for (int j = 0; j < S::SCALES; j++) {
          const unsigned row = min(own.column + 32 * i + lane, n - 1), column = min(start + STEP / S::SCALES * j, k - 1);
          scale[i][j] = scales(0, row / S::GROUP_ROWS, column / S::GROUP);
          zero[i][j] = zeros(0, row / S::GROUP_ROWS, column / S::GROUP);
        }
      }
      Buffer& buffer = shared.ring[slot];
      empty[slot].await(step / S::BUFFERS - 1);
      if (lane == 0) {
        full[slot].announce(sizeof(buffer.x) + sizeof(buffer.codes));
        codes.copy_tile(buffer.codes, own.column, start / 8 * Format::BITS, full[slot]);
        UNROLL for (int i = 0; i < 2; i++) x.copy_tile(buffer.x[i], own.row, start + 64 * i, full[slot]);
      }
      UNROLL for (int i = 0; i < COLUMNS / 32; i++) {
        UNROLL for (int j = 0; j < S::SCALES; j++) {
          buffer.scales[j][32 * i + lane] = scale[i][j];
          if constexpr (!is_none<Zero>) buffer.zeros[j][32 * i + lane] = zero[i][j];
        }
      }
      full[slot].arrive_if(true);
    }
  }

  // A quad has two outputs in each tile. This is the i-th of them all.
  static INLINE int output(int i) { return i / 2 * 128 + threadIdx.x / 32 * 16 + i % 2 * 8 + quad(); }

  // Of the 32 weights in a part of a step, the tensor cores want every fourth pair from each lane of a quad.
  static INLINE void gather(unsigned (&words)[WORDS], const Buffer& buffer, int output, int part) {
    const int place = place_in_quad();
    UNROLL for (int i = 0; i < WORDS; i++) {
      const unsigned char* piece = buffer.codes + swizzled<CODE_BYTES>(output, 16 * (WORDS * part + i));
      if constexpr (Format::BITS == 4) {
        const uint4 all = *(const uint4*)piece;
        const unsigned bytes = 0x40 + 0x11 * place;
        words[i] = __byte_perm(__byte_perm(all.x, all.y, bytes), __byte_perm(all.z, all.w, bytes), 0x5410);
      } else {
        const unsigned* some = (const unsigned*)piece + place / 2;
        words[i] = __byte_perm(some[0], some[2], place % 2 ? 0x7632 : 0x5410);
      }
    }
  }

  // Leaves the block's sums in shared memory. Each part is decoded while the one before it is being multiplied.
  INLINE void multiply(const Share& own, Shared& shared, Barrier* full, Barrier* empty) const {
    float sums[S::TILES][S::ROWS / 2] = {};
    __builtin_assume(own.steps > 0);  // or the assembler sees the zeros as a write to a running product's sums
    _Pragma("unroll 1") for (int step = 0; step < own.steps; step++) {
      const Buffer& buffer = shared.ring[step % S::BUFFERS];
      full[step % S::BUFFERS].await(step / S::BUFFERS);
      unsigned words[4][2 * S::TILES][WORDS];
      Scale scale[S::SCALES][2 * S::TILES];
      Zero zero[S::SCALES][2 * S::TILES];
      auto fetch = [&](int part) {
        UNROLL for (int i = 0; i < 2 * S::TILES; i++) {
          gather(words[part][i], buffer, output(i), part);
          if (const int group = part * S::SCALES / 4; part * S::SCALES % 4 == 0) {
            scale[group][i] = buffer.scales[group][output(i)];
            if constexpr (!is_none<Zero>) zero[group][i] = buffer.zeros[group][output(i)];
          }
        }
      };
      fetch(0);
      UNROLL for (int part = 0; part < 4; part++) {
        if (part < 3) fetch(part + 1);
        Run weights[2 * S::TILES];
        UNROLL for (int i = 0; i < 2 * S::TILES; i++) {
          const int group = part * S::SCALES / 4;
          weights[i] = in_order(Format::template decode<T>(+words[part][i], scale[group][i], zero[group][i]));
          // Past the end of a row the codes are zeros, which need not stand for a finite number.
          if (S::RAGGED && part > 0 && (own.first_step + step) * STEP + 32 * part >= k) weights[i] = {};
          UNROLL for (unsigned& word : weights[i].words) pin(word);
        }
        begin_products();
        UNROLL for (int half = 0; half < 2; half++) {
          const auto rows = descriptor(buffer.x) + (part / 2 * sizeof(buffer.x[0]) + part % 2 * 64 + half * 32) / 16;
          UNROLL for (int tile = 0; tile < S::TILES; tile++) {
            warpgroup_mma(sums[tile], weights[2 * tile].words + 2 * half, weights[2 * tile + 1].words + 2 * half, rows);
          }
        }
        commit_products();
        await_products<1>();
        if (part == 0) empty[(step + S::BUFFERS - 1) % S::BUFFERS].arrive_if(step > 0);
      }
    }
    await_products<0>();
    meet<1>();
    UNROLL for (int tile = 0; tile < S::TILES; tile++) {
      UNROLL for (int i = 0; i < S::ROWS / 2; i++) {
        pin(sums[tile][i]);
        shared.sums[i / 4 * 8 + 2 * place_in_quad() + i % 2][output(2 * tile + i / 2 % 2)] = sums[tile][i];
      }
    }
  }

  // A barrier for the multiplying threads of a block, or of its cluster, whose loaders leave without it.
  template <int BLOCKS> static INLINE void meet() {
    if constexpr (BLOCKS == 1) asm volatile("bar.sync 1, %0;" ::"n"(MULTIPLIERS) : "memory");
    else asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  }

  static INLINE float4 sums_of_block(const float* at, int rank) {
    if constexpr (S::CLUSTER == 1) return *(const float4*)at;
    else return *(const float4*)__cluster_map_shared_rank(at, rank);
  }

  // The cluster's blocks share out the rows, and add up their sums in the order of the ranks.
  INLINE void store(const Share& own, const Shared& shared) const {
    constexpr int ACROSS = COLUMNS / 4, DOWN = MULTIPLIERS / ACROSS;
    const int place = threadIdx.x % ACROSS * 4, column = own.column + place, height = min(S::ROWS, rows - own.row);
    float added[4] = {};
    if constexpr (!is_none<Bias>) {
      UNROLL for (int i = 0; i < 4; i++) added[i] = number(bias(0, 0, min(column + i, n - 1)));
    }
    meet<S::CLUSTER>();
    _Pragma("unroll 4") for (int row = own.rank * DOWN + threadIdx.x / ACROSS; row < height; row += S::CLUSTER * DOWN) {
      float4 sum = sums_of_block(&shared.sums[row][place], 0);
      UNROLL for (int rank = 1; rank < S::CLUSTER; rank++) {
        const float4 more = sums_of_block(&shared.sums[row][place], rank);
        sum = {sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w};
      }
      const unsigned words[] = {narrow_pair<T>(sum.x + added[0], sum.y + added[1]),
                                narrow_pair<T>(sum.z + added[2], sum.w + added[3])};
      T* to = out + (long long)(own.row + row) * n + column;
      if constexpr (S::VECTOR == 4) {
        if (column < n) write<8>(words, 0, to);
      } else {
        UNROLL for (int i = 0; i < 4; i++) {
          if (column + i < n) write<2>(words, 2 * i, to + i);
        }
      }
    }
    // A block's shared memory ends with it.
    if constexpr (S::CLUSTER > 1) meet<S::CLUSTER>();
  }
};
