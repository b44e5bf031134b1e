// What a stage works with: a row's values in registers, with PyTorch's arithmetic and rounding.
// No CUDA header is included, so that NVRTC needs no toolkit and stays quick.

#define INLINE __forceinline__
#define UNROLL _Pragma("unroll")

struct f16 { unsigned short bits; };
struct bf16 { unsigned short bits; };
struct fp8 { unsigned char bits; };

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

// An op's None, and its bool and int arguments, are known at compile time.
struct None {};
template <class T> constexpr bool is_none = same<const T, const None>;
template <auto V> struct Constant {
  static constexpr auto value = V;
  constexpr operator decltype(V)() const { return V; }
};

template <class A, class B> struct Pair { A first; B second; };
template <class A, class B> INLINE Pair<A, B> results(A a, B b) { return {a, b}; }

// A team of THREADS holds one of the TILES of a row. Each thread has CHUNKS runs of 8 neighbouring columns.
template <long long Width, int Threads, int Chunks, int Tiles> struct Layout {
  static constexpr long long WIDTH = Width;
  static constexpr int THREADS = Threads, CHUNKS = Chunks, TILES = Tiles, COUNT = 8 * Chunks, TILE = COUNT * Threads;
  static constexpr bool FULL = (long long)TILE * Tiles == Width;
  static constexpr int step(int i) { return i / 8 * Threads * 8 + i % 8; }  // from the thread's first column
  static INLINE int column(int i) { return threadIdx.x % Threads * 8 + step(i); }
};

// One thread's share of a row, packed as it lies in memory.
template <class T, class L> struct Values {
  static constexpr long long WIDTH = L::WIDTH;
  static constexpr int PER_WORD = 4 / sizeof(T), WORDS = L::COUNT / PER_WORD;
  unsigned words[WORDS];

  INLINE float operator[](int i) const {
    const unsigned word = words[i / PER_WORD];
    if constexpr (same<T, float>) return __uint_as_float(word);
    else if constexpr (same<T, bf16>) return __uint_as_float(i % 2 ? word & 0xffff0000u : word << 16);
    else {
      float x;
      asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((unsigned short)(i % 2 ? word >> 16 : word)));
      return x;
    }
  }
};

// An operand of integers or bools. A stage reads it with `[i]` or through `map`, and converts as it sees fit.
template <class T> constexpr bool is_integer = same<T, bool> || same<T, signed char> || same<T, int> || same<T, long long>;
template <class T, class L> struct Integers {
  T at[L::COUNT];
  INLINE T operator[](int i) const { return at[i]; }
};

// A router's result: each of a warp's first N lanes holds one element.
template <class T, int N> struct PerLane { T value; };

// Values of float, the i-th being f(i).
template <class L, class F> INLINE Values<float, L> generate(F f) {
  Values<float, L> y;
  UNROLL for (int i = 0; i < L::COUNT; i++) y.words[i] = __float_as_uint(f(i));
  return y;
}

template <class T, class L> INLINE float element(const Values<T, L>& x, int i) { return x[i]; }
template <class T, class L> INLINE T element(const Integers<T, L>& x, int i) { return x[i]; }
INLINE float element(float x, int) { return x; }

// f, a function of floats, applied to each column of x and of the others, which may be Values, Integers or floats.
template <class F, class T, class L, class... Others>
INLINE Values<float, L> map(F f, const Values<T, L>& x, const Others&... others) {
  return generate<L>([&](int i) { return f(x[i], element(others, i)...); });
}

// Rounding

// Two floats as two T side by side, the first lowest: rounded to the nearest even; 8-bit types saturate.
template <class T> INLINE unsigned narrow_pair(float low, float high) {
  unsigned pair;
  if constexpr (same<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else if constexpr (same<T, f16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else if constexpr (same<T, fp8> && __CUDA_ARCH__ >= 890) {
    unsigned short bytes;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high), "f"(low));
    pair = bytes;
  } else if constexpr (same<T, fp8>) {
    auto convert = [](float x) -> unsigned {
      const float size = fminf(fabsf(x), 448.f);
      const unsigned bits = __float_as_uint(size), sign = __float_as_uint(x) >> 31 << 7;
      const unsigned normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
      return x != x ? 0x7f : sign | (size < 0x1p-6f ? __float2uint_rn(size * 512.f) : normal);
    };
    pair = convert(low) | convert(high) << 8;
  } else {
    // NaN becomes 0.
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;" : "=r"(pair) : "r"(__float2int_rn(high)), "r"(__float2int_rn(low)));
  }
  return pair;
}

template <class T, class U, class L> INLINE Values<T, L> to(const Values<U, L>& x) {
  if constexpr (same<T, U>) {
    return x;
  } else {
    Values<T, L> y;
    UNROLL for (int word = 0; word < y.WORDS; word++) {
      const int i = word * y.PER_WORD;
      if constexpr (sizeof(T) == 4) y.words[word] = __float_as_uint(x[i]);
      else if constexpr (sizeof(T) == 2) y.words[word] = narrow_pair<T>(x[i], x[i + 1]);
      else y.words[word] = narrow_pair<T>(x[i], x[i + 1]) | narrow_pair<T>(x[i + 2], x[i + 3]) << 16;
    }
    return y;
  }
}

template <class T, class U, int N> INLINE PerLane<T, N> to(const PerLane<U, N>& x) {
  if constexpr (sizeof(T) == 2) return {{(unsigned short)narrow_pair<T>(x.value, 0.f)}};
  else return {x.value};
}

INLINE auto widen(const auto& x) { return to<float>(x); }
template <class T, class L> INLINE auto round_like(const Values<T, L>&, const auto& x) { return to<T>(x); }

// Arithmetic promotes as in PyTorch: Values of one dtype, or Values and a number, give that dtype; else float.
// Two 16-bit values then take one instruction, which rounds as the detour through float would.

#define ARITHMETIC(op, instruction, paired)                                                                      \
  template <class T, class U, class L> INLINE auto operator op(const Values<T, L>& a, const Values<U, L>& b) {   \
    if constexpr (paired && same<T, U> && (same<T, f16> || (same<T, bf16> && __CUDA_ARCH__ >= 900))) {           \
      Values<T, L> y;                                                                                            \
      UNROLL for (int i = 0; i < y.WORDS; i++) {                                                                 \
        if constexpr (same<T, f16>)                                                                              \
          asm(instruction ".rn.f16x2 %0, %1, %2;" : "=r"(y.words[i]) : "r"(a.words[i]), "r"(b.words[i]));        \
        else asm(instruction ".rn.bf16x2 %0, %1, %2;" : "=r"(y.words[i]) : "r"(a.words[i]), "r"(b.words[i]));    \
      }                                                                                                          \
      return y;                                                                                                  \
    } else {                                                                                                     \
      const auto exact = map([](float x, float y) { return x op y; }, a, b);                                     \
      if constexpr (same<T, U>) return to<T>(exact);                                                             \
      else return exact;                                                                                         \
    }                                                                                                            \
  }                                                                                                              \
  template <class T, class L> INLINE auto operator op(const Values<T, L>& a, float b) {                          \
    return to<T>(map([=](float x) { return x op b; }, a));                                                       \
  }                                                                                                              \
  template <class T, class L> INLINE auto operator op(float a, const Values<T, L>& b) {                          \
    return to<T>(map([=](float x) { return a op x; }, b));                                                       \
  }
ARITHMETIC(+, "add", true)
ARITHMETIC(-, "sub", true)
ARITHMETIC(*, "mul", true)
ARITHMETIC(/, "div", false)

// The larger and the smaller of two; NaN if either is, as in PyTorch.
INLINE float maximum(float a, float b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
INLINE float minimum(float a, float b) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }

INLINE float power_of_two(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }

INLINE float sigmoid(float x) {
  x = 1.f + power_of_two(x * -1.4426950408889634f);
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
