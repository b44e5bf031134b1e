// What a skeleton works with: moving rows between memory and registers, and overlapping with the kernel before.

// Programmatic dependent launch: a kernel starts while the one before still runs, and waits before it touches memory.
INLINE void let_next_kernel_start() {
  if constexpr (__CUDA_ARCH__ >= 900) asm volatile("griddepcontrol.launch_dependents;");
}

// A no-op that the assembler moves no load across. It would put off a weight's until the row had arrived.
INLINE void issue_loads() { let_next_kernel_start(); }

// No address is null. The test makes the assembler work them out before the wait, where time is free.
INLINE void wait_for_previous_kernel(const auto*... addresses) {
  if constexpr (__CUDA_ARCH__ >= 900) {
    if ((... | (unsigned long long)addresses)) asm volatile("griddepcontrol.wait;" ::: "memory");
  }
}

// Into L2, where every write lands: so it is safe before the wait, whatever the kernels before write.
INLINE void prefetch_line(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

// A set of stages runs in three phases, so that a skeleton can put its own work between them. Before the wait,
// `prefetch` finds the addresses. After it, `load` starts the loads, and `compute` runs the stages and stores.
template <class F> struct Part { F prefetch; };
template <class F> struct Placed { F load; };
template <class F> struct Loaded { F compute; };
template <class F> Part(F) -> Part<F>;
template <class F> Placed(F) -> Placed<F>;
template <class F> Loaded(F) -> Loaded<F>;
#define NOTHING (Placed{[] { return Loaded{[](const auto&...) {}}; }})

// Accesses are written in PTX, since the compiler splits some wide stores into narrow ones.
template <int BYTES> INLINE void read(unsigned* words, int byte, const void* from) {
  unsigned* w = words + byte / 4;
  if constexpr (BYTES == 32) {
    read<16>(w, 0, from), read<16>(w, 16, (const char*)from + 16);
  } else if constexpr (BYTES == 16) {
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "l"(from));
  } else if constexpr (BYTES == 8) {
    asm volatile("ld.global.v2.u32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(from));
  } else if constexpr (BYTES == 4) {
    asm volatile("ld.global.u32 %0, [%1];" : "=r"(w[0]) : "l"(from));
  } else {
    unsigned part;
    if constexpr (BYTES == 2) asm volatile("ld.global.u16 %0, [%1];" : "=r"(part) : "l"(from));
    else asm volatile("ld.global.u8 %0, [%1];" : "=r"(part) : "l"(from));
    w[0] |= part << (byte % 4 * 8);
  }
}

template <int BYTES> INLINE void write(const unsigned* words, int byte, void* to) {
  const unsigned* w = words + byte / 4;
  if constexpr (BYTES == 32) {
    write<16>(w, 0, to), write<16>(w, 16, (char*)to + 16);
  } else if constexpr (BYTES == 16) {
    asm volatile("st.global.v4.u32 [%4], {%0, %1, %2, %3};" ::"r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "l"(to));
  } else if constexpr (BYTES == 8) {
    asm volatile("st.global.v2.u32 [%2], {%0, %1};" ::"r"(w[0]), "r"(w[1]), "l"(to));
  } else if constexpr (BYTES == 4) {
    asm volatile("st.global.u32 [%1], %0;" ::"r"(w[0]), "l"(to));
  } else if constexpr (BYTES == 2) {
    asm volatile("st.global.u16 [%1], %0;" ::"r"(w[0] >> (byte % 4 * 8)), "l"(to));
  } else {
    asm volatile("st.global.u8 [%1], %0;" ::"r"(w[0] >> (byte % 4 * 8)), "l"(to));
  }
}

// A thread's place in a row of memory, whose elements move VECTOR at a time. Column c is element c / REPEAT,
// modulo PERIOD if that is set.
template <class T, class L, int VECTOR, int PERIOD, int REPEAT> struct Place {
  T* at;
  long long first;

  // `tile` is the first column of the team's tile.
  INLINE Place(T* row, long long tile) : first(tile + L::column(0)) {
    at = row + (PERIOD ? element(0, 0) : (unsigned long long)first / REPEAT);
  }

  INLINE unsigned element(int run, int i) const {
    return ((unsigned)(first + L::step(run)) / REPEAT + i) % (PERIOD ? PERIOD : 1);
  }

  INLINE bool inside(int i) const {
    return L::FULL || (L::TILES == 1 && L::step(i) + 8 * (L::THREADS - 1) < L::WIDTH) || first + L::step(i) < L::WIDTH;
  }

  INLINE void prefetch() const {
    UNROLL for (int i = 0; i < L::COUNT; i += 8) {
      if (inside(i)) prefetch_line(at + L::step(i));
    }
  }

  // Without a period, columns past the end of the row are zero.
  INLINE Integers<T, L> load() const requires is_integer<T> {
    Integers<T, L> x = {};
    UNROLL for (int i = 0; i < L::COUNT; i++) {
      if (PERIOD || inside(i)) x.at[i] = at[PERIOD ? (int)(element(i & ~7, i % 8 / REPEAT) - element(0, 0)) : L::step(i)];
    }
    return x;
  }

  INLINE Values<T, L> load(long long shift = 0) const requires(!is_integer<T>) {
    Values<T, L> x = {};
    UNROLL for (int run = 0; run < L::COUNT; run += 8) {
      unsigned* words = x.words + run / x.PER_WORD;
      if (PERIOD == 1 && run) {
        UNROLL for (int i = 0; i < 8 / x.PER_WORD; i++) words[i] = x.words[i];
        continue;
      }
      UNROLL for (int i = 0; i < 8 / REPEAT; i += VECTOR) {
        if constexpr (PERIOD) {
          read<VECTOR * sizeof(T)>(words, i * sizeof(T), at + shift + (int)(element(run, i) - element(0, 0)));
        } else if (inside(run + i)) {
          read<VECTOR * sizeof(T)>(words, i * sizeof(T), at + shift + L::step(run + i));
        }
      }
      UNROLL for (int word = 8 / x.PER_WORD - 1; word >= 0 && REPEAT > 1; word--) {
        const int source = word * x.PER_WORD / REPEAT;
        words[word] = x.PER_WORD == 1 ? words[source] : __byte_perm(words[source / 2], 0, source % 2 ? 0x3232 : 0x1010);
      }
    }
    return x;
  }

  // Row `index` of a table of `limit` rows. Outside the table nothing is read but row 0, and the result is NaN.
  INLINE Values<T, L> look_up(long long index, long long limit, long long stride) const {
    const bool found = (unsigned long long)index < (unsigned long long)limit;
    auto x = load(found ? index * stride : 0);
    UNROLL for (unsigned& word : x.words) word = found ? word : ~0u;
    return x;
  }

  template <int N> INLINE void store(const PerLane<T, N>& x) const {
    if (threadIdx.x % 32 < N) at[threadIdx.x % 32 - first] = x.value;
  }

  // With REPEAT above 1, so many columns hold one value, and it is stored once.
  template <class U> INLINE void store(const Values<U, L>& x, long long shift = 0) const {
    UNROLL for (int i = 0; i < L::COUNT; i += REPEAT > 1 ? 8 : VECTOR) {
      if (REPEAT == 1) {
        if (inside(i)) write<VECTOR * sizeof(T)>(x.words, i * sizeof(T), at + shift + L::step(i));
      } else if (REPEAT == L::WIDTH ? i == 0 && first == 0 : first % REPEAT == 0 && inside(i)) {
        write<sizeof(T)>(x.words, i * sizeof(T), at + shift + L::step(i) / REPEAT);
      }
    }
  }
};
