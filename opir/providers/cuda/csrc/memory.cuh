// What a skeleton works with: moving rows between memory and registers, and overlapping with the kernel before.

// Programmatic dependent launch: a kernel starts while the one before still runs, and waits before it touches
// memory. No pointer here is __restrict__, since that would let the compiler move a load above the wait.
INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Safe before the wait even if the kernel before writes the row: L2 is where that write lands.
template <class L, class T> INLINE void prefetch(const T* row, long long first) {
  UNROLL for (int i = 0; i < L::COUNT; i += 8) {
    if (L::FULL || first + L::column(i) < L::WIDTH) asm volatile("prefetch.global.L2 [%0];" ::"l"(row + first + L::column(i)));
  }
}

// One thread's share of a row as it lies in memory. Each element stands for REPEAT columns.
template <class T, class L, int REPEAT = 1> struct Packed { unsigned words[L::CHUNKS][2 * sizeof(T)]; };

template <int BYTES> INLINE void read(unsigned* words, int byte, const void* from) {
  unsigned* to = words + byte / 4;
  if constexpr (BYTES >= 16) {
    UNROLL for (int i = 0; i < BYTES / 16; i++, to += 4) {
      const uint4 v = ((const uint4*)from)[i];
      to[0] = v.x, to[1] = v.y, to[2] = v.z, to[3] = v.w;
    }
  } else if constexpr (BYTES == 8) {
    const uint2 v = *(const uint2*)from;
    to[0] = v.x, to[1] = v.y;
  } else if constexpr (BYTES == 4) {
    *to = *(const unsigned*)from;
  } else {
    *to |= (unsigned)*(const unsigned short*)from << byte % 4 * 8;
  }
}

template <int BYTES> INLINE void write(const unsigned* words, int byte, void* to) {
  const unsigned* from = words + byte / 4;
  if constexpr (BYTES >= 16) {
    UNROLL for (int i = 0; i < BYTES / 16; i++, from += 4) ((uint4*)to)[i] = make_uint4(from[0], from[1], from[2], from[3]);
  } else if constexpr (BYTES == 8) {
    *(uint2*)to = make_uint2(from[0], from[1]);
  } else if constexpr (BYTES == 4) {
    *(unsigned*)to = *from;
  } else if constexpr (BYTES == 2) {
    *(unsigned short*)to = *from >> byte % 4 * 8;
  } else {
    *(unsigned char*)to = *from >> byte % 4 * 8;
  }
}

// The tile of `row` that starts at column `first`, VECTOR elements at a time. Column c is element c / REPEAT,
// modulo PERIOD if that is set. Without a period, columns past the end are zero.
template <class L, int VECTOR, int PERIOD, int REPEAT, class T>
INLINE Packed<T, L, REPEAT> load(const T* row, long long first) {
  Packed<T, L, REPEAT> x = {};
  UNROLL for (int chunk = 0; chunk < L::CHUNKS; chunk++) {
    UNROLL for (int i = 0; i < 8 / REPEAT; i += VECTOR) {
      const unsigned long long at = (unsigned long long)(first + L::column(8 * chunk)) / REPEAT + i;
      if constexpr (PERIOD) read<VECTOR * sizeof(T)>(x.words[chunk], i * sizeof(T), row + (unsigned)at % PERIOD);
      else if (L::FULL || at < L::WIDTH) read<VECTOR * sizeof(T)>(x.words[chunk], i * sizeof(T), row + at);
    }
  }
  return x;
}

// Row `index` of a table of `limit` rows. Outside the table nothing is read but row 0, and the result is NaN.
template <class L, int VECTOR, int PERIOD, int REPEAT, class T>
INLINE Packed<T, L, REPEAT> look_up(const T* table, long long first, long long index, long long limit, long long stride) {
  const bool inside = (unsigned long long)index < (unsigned long long)limit;
  auto x = load<L, VECTOR, PERIOD, REPEAT>(table + (inside ? index : 0) * stride, first);
  UNROLL for (auto& chunk : x.words) UNROLL for (unsigned& word : chunk) word = inside ? word : ~0u;
  return x;
}

// With GROUP above 1, every GROUP columns hold one value, and it is stored once.
template <int VECTOR, int GROUP, class T, class L> INLINE void store(T* row, long long first, const Packed<T, L>& x) {
  UNROLL for (int chunk = 0; chunk < L::CHUNKS; chunk++) {
    UNROLL for (int i = 0; i < (GROUP > 1 ? 1 : 8); i += VECTOR) {
      const unsigned long long column = first + L::column(8 * chunk) + i;
      if (column % GROUP == 0 && (L::FULL || column < L::WIDTH)) {
        write<VECTOR * sizeof(T)>(x.words[chunk], i * sizeof(T), row + column / GROUP);
      }
    }
  }
}

template <class T, class L, int REPEAT> INLINE Values<T, L> unpack(const Packed<T, L, REPEAT>& x) {
  Values<T, L> y;
  UNROLL for (int i = 0; i < L::COUNT; i++) {
    const int at = i % 8 / REPEAT;
    if constexpr (same<T, float>) y.v[i] = __uint_as_float(x.words[i / 8][at]);
    else y.v[i] = widen_half<T>(x.words[i / 8][at / 2], at % 2);
  }
  return y;
}

// Two floats as 8-bit values, the first in the low byte: rounded to the nearest even, and saturating.
template <class T> INLINE unsigned byte_pair(float low, float high) {
  if constexpr (same<T, fp8>) {
#if __CUDA_ARCH__ >= 890
    unsigned short pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
#else
    auto convert = [](float x) -> unsigned {
      const float size = fminf(fabsf(x), 448.f);
      const unsigned bits = __float_as_uint(size);
      const unsigned normal = (bits + 0x7ffff + (bits >> 20 & 1) >> 20) - (120 << 3);
      return x != x ? 0x7f : (size < 0x1p-6f ? __float2uint_rn(size * 512.f) : normal) | __float_as_uint(x) >> 31 << 7;
    };
    return convert(low) | convert(high) << 8;
#endif
  } else {
    int a, b;  // NaN becomes 0
    asm("cvt.rni.sat.s8.f32 %0, %1;" : "=r"(a) : "f"(low));
    asm("cvt.rni.sat.s8.f32 %0, %1;" : "=r"(b) : "f"(high));
    return a & 0xff | (b & 0xff) << 8;
  }
}

template <class T, class U, class L> INLINE Packed<T, L> pack(const Values<U, L>& x) {
  Packed<T, L> y;
  UNROLL for (int i = 0; i < L::COUNT; i += 4 / sizeof(T)) {
    unsigned& word = y.words[i / 8][i % 8 * sizeof(T) / 4];
    if constexpr (sizeof(T) == 4) word = __float_as_uint(x.v[i]);
    else if constexpr (sizeof(T) == 2) word = narrow_pair<T>(x.v[i], x.v[i + 1]);
    else word = byte_pair<T>(x.v[i], x.v[i + 1]) | byte_pair<T>(x.v[i + 2], x.v[i + 3]) << 16;
  }
  return y;
}
