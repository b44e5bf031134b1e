// Passing floats between the blocks of a cluster. They come by asynchronous stores into the receiver's shared
// memory, which need no fence, and a barrier there counts their bytes. A cluster of one block uses plain stores.

template <int CLUSTER> struct Mailbox {
  unsigned long long barrier;

  static INLINE unsigned address(const void* shared) { return __cvta_generic_to_shared(shared); }

  static INLINE unsigned in_block(const void* shared, int rank) {
    unsigned at;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(at) : "r"(address(shared)), "r"(rank));
    return at;
  }

  // Every thread of the cluster calls it, before any sends. This block is to receive so many bytes.
  INLINE void open(int bytes) {
    if constexpr (CLUSTER > 1) {
      if (threadIdx.x == 0) {
        asm volatile("mbarrier.init.shared.b64 [%0], 1; mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                     "fence.mbarrier_init.release.cluster;" ::"r"(address(&barrier)), "r"(bytes) : "memory");
      }
      __syncwarp();
      asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
    }
  }

  // Stores `value`, one float or a multiple of four, at the place that `to` has in block `rank`.
  template <class V> INLINE void send(V& to, int rank, const V& value) {
    if constexpr (CLUSTER == 1) {
      to = value;
    } else if constexpr (sizeof(V) == 4) {
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::
                   "r"(in_block(&to, rank)), "f"(value), "r"(in_block(&barrier, rank)) : "memory");
    } else {
      UNROLL for (int i = 0; i < sizeof(V) / 4; i += 4) {
        const float* f = (const float*)&value + i;
        asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::
                     "r"(in_block(&to, rank) + 4 * i), "f"(f[0]), "f"(f[1]), "f"(f[2]), "f"(f[3]),
                     "r"(in_block(&barrier, rank)) : "memory");
      }
    }
  }

  INLINE void await() {
    if constexpr (CLUSTER == 1) __syncthreads();
    for (unsigned full = CLUSTER == 1; !full;) {
      if constexpr (CLUSTER > 1) {
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
                     : "=r"(full) : "r"(address(&barrier)) : "memory");
      }
    }
  }
};
