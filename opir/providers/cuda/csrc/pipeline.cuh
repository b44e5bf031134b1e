// What sm_90 does in the background: copies of tiles into shared memory, and products by a warpgroup of 4 warps.

INLINE unsigned shared_address(const void* at) { return __cvta_generic_to_shared(at); }

// Its phases are numbered from 0. One ends when all its arrivals, and all the bytes that they announced, have come.
struct Barrier {
  unsigned long long state;

  INLINE void open(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  // With no branch: one among running products makes the assembler wait for each of them.
  INLINE void arrive_if(bool wanted) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0]; }" ::
                 "r"(shared_address(this)), "r"((int)wanted) : "memory");
  }
  INLINE void announce(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }

  // Only the phase's parity counts, so the one before it must have ended. Phase -1 has.
  INLINE void await(int phase) {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }" ::
                 "r"(shared_address(this)), "r"(phase & 1) : "memory");
  }
};

// The driver's description of a matrix and of its tiles. What a tile has outside the matrix is zeros.
struct __align__(64) TensorMap {
  unsigned long long opaque[16];

  INLINE void copy_tile(void* to, int row, int column, Barrier& done) const {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::
                 "r"(shared_address(to)), "l"(this), "r"(column), "r"(row), "r"(shared_address(&done)) : "memory");
  }
};

// Where a copy puts a byte of a tile whose rows have BYTES. The pieces of 16 bytes of 8 rows then share no bank.
template <int BYTES> INLINE int swizzled(int row, int byte) {
  return row * BYTES + (byte ^ row * BYTES / 128 % (BYTES / 16) * 16);
}

// Names 16 columns of such a tile to the tensor cores: rows of 128 bytes, swizzled, 1024 bytes to each 8 of them.
INLINE unsigned long long descriptor(const void* first) {
  return 1ull << 62 | (1024ull >> 4) << 32 | 1 << 16 | (shared_address(first) & 0x3ffff) >> 4;
}

// A batch of products goes between these two. Its registers must be left alone until it has ended.
INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int RUNNING> INLINE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(RUNNING) : "memory");
}

// The compiler moves no use of the value across this.
INLINE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
INLINE void pin(unsigned& value) { asm volatile("" : "+r"(value)::"memory"); }
