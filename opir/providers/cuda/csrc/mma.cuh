// Products of 16-bit values on the tensor cores, straight from the registers that a load fills.
//
// A warp is 8 quads of 4 lanes. Each quad holds one row of either factor, and each of its lanes a run of 16 bytes.
// The instruction wants other columns in those registers, but a sum of products does not care for their order.

INLINE int quad() { return threadIdx.x % 32 / 4; }
INLINE int place_in_quad() { return threadIdx.x % 4; }

struct __align__(16) Run { unsigned words[4]; };

// Zeros unless `wanted`.
template <int VECTOR> INLINE Run load_run(const auto* from, bool wanted) {
  Run run = {};
  if (wanted) {
    UNROLL for (int at = 0; at < 16; at += VECTOR * sizeof(*from)) {
      read<VECTOR * sizeof(*from)>(run.words, at, (const char*)from + at);
    }
  }
  return run;
}

// The same, for what is read once: it stays out of L1. A quad reads half a line, and the next load the rest.
template <int VECTOR> INLINE Run stream_run(const auto* from, bool wanted) {
  if constexpr (VECTOR * sizeof(*from) < 16) return load_run<VECTOR>(from, wanted);
  Run run = {};
  unsigned* w = run.words;
  if (wanted) {
    asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "l"(from));
  }
  return run;
}

// sums += A B^T over 16 columns. A has rows `a` and, 8 further down, `low`; each is two words, as is B's row.
// A lane gets the sums of its quad's rows of A with rows 2 * place_in_quad() and the next of B.
template <class T> INLINE void mma(float (&sums)[4], const unsigned* a, const unsigned* low, const unsigned* b) {
#define MMA(type)                                                                                                 \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, " \
      "{%0, %1, %2, %3};"                                                                                         \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                                \
      : "r"(a[0]), "r"(low[0]), "r"(a[1]), "r"(low[1]), "r"(b[0]), "r"(b[1]))
  if constexpr (same<T, bf16>) MMA("bf16");
  else MMA("f16");
}

// The same over the columns of a quad's runs.
template <class T> INLINE void multiply_runs(float (&sums)[4], const Run& a, const Run& low, const Run& b) {
  UNROLL for (int i = 0; i < 4; i += 2) mma<T>(sums, a.words + i, low.words + i, b.words + i);
}
