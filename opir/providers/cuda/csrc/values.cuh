// What a stage works with: a row's values in registers, and arithmetic, rounding and reductions on them.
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
  static INLINE int column(int i) { return (i / 8 * Threads + threadIdx.x % Threads) * 8 + i % 8; }
};

// One thread's share of a row, as floats. T is the dtype that they came from; arithmetic gives float.
template <class T, class L> struct Values {
  using Type = T;
  static constexpr long long WIDTH = L::WIDTH;
  float v[L::COUNT];
};

template <class T, class L> INLINE float element(const Values<T, L>& x, int i) { return x.v[i]; }
INLINE float element(float x, int) { return x; }

// f applied to each column of x and of the others, which may be Values or floats.
template <class F, class T, class L, class... Others>
INLINE Values<float, L> map(F f, const Values<T, L>& x, const Others&... others) {
  Values<float, L> y;
  UNROLL for (int i = 0; i < L::COUNT; i++) y.v[i] = f(x.v[i], element(others, i)...);
  return y;
}

#define ARITHMETIC(op)                                                                                   \
  template <class T, class L, class B> INLINE auto operator op(const Values<T, L>& a, const B& b) {      \
    return map([](float x, float y) { return x op y; }, a, b);                                           \
  }                                                                                                      \
  template <class T, class L> INLINE auto operator op(float a, const Values<T, L>& b) {                  \
    return map([](float y, float x) { return x op y; }, b, a);                                           \
  }
ARITHMETIC(+) ARITHMETIC(-) ARITHMETIC(*) ARITHMETIC(/)

// Rounding

// Two floats as 16-bit values in one word, the first in the low half. A pair converts as fast as one.
template <class T> INLINE unsigned narrow_pair(float low, float high) {
  unsigned word;
  if constexpr (same<T, bf16>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

template <class T> INLINE float widen_half(unsigned word, int half) {
  if constexpr (same<T, bf16>) return __uint_as_float(half ? word & 0xffff0000u : word << 16);
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((unsigned short)(half ? word >> 16 : word)));
  return x;
}

// x, rounded to the dtype of `like`.
template <class T, class U, class L> INLINE Values<T, L> round_like(const Values<T, L>& like, const Values<U, L>& x) {
  Values<T, L> y;
  UNROLL for (int i = 0; i < L::COUNT; i++) {
    if constexpr (same<T, float>) y.v[i] = x.v[i];
    else y.v[i] = widen_half<T>(narrow_pair<T>(x.v[i & ~1], x.v[i | 1]), i % 2);
  }
  return y;
}

// The larger and the smaller of two; NaN if either is, as in PyTorch.
INLINE float maximum(float a, float b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
INLINE float minimum(float a, float b) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }

// Reductions. Their order depends on the layout alone.

template <class F> INLINE float reduce_run(F f, const float* v) {
  return f(f(f(v[0], v[1]), f(v[2], v[3])), f(f(v[4], v[5]), f(v[6], v[7])));
}

template <int LANES, class F> INLINE float reduce_lanes(F f, float x) {
  UNROLL for (int distance = LANES / 2; distance; distance /= 2) x = f(x, __shfl_xor_sync(~0u, x, distance));
  return x;
}

template <class F, class T, class L> INLINE float reduce_row(F f, float neutral, Values<T, L> x) {
  static_assert(L::TILES == 1, "this stage reduces over the row, so its op must declare Rowwise(span=None)");
  UNROLL for (int i = 0; i < L::COUNT; i++) if (!L::FULL && L::column(i) >= L::WIDTH) x.v[i] = neutral;
  float total = reduce_run(f, x.v);
  UNROLL for (int chunk = 1; chunk < L::CHUNKS; chunk++) total = f(total, reduce_run(f, x.v + 8 * chunk));
  total = reduce_lanes<L::THREADS < 32 ? L::THREADS : 32>(f, total);
  if constexpr (L::THREADS > 32) {
    constexpr int WARPS = L::THREADS / 32;
    __shared__ __align__(16) float partial[WARPS];
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = total;
    __syncthreads();
    if constexpr (WARPS <= 8) {
      float all[8];
      UNROLL for (int warp = 0; warp < 8; warp++) all[warp] = warp < WARPS ? partial[warp] : neutral;
      total = reduce_run(f, all);
    } else {
      total = reduce_lanes<32>(f, threadIdx.x % 32 < WARPS ? partial[threadIdx.x % 32] : neutral);
    }
    __syncthreads();  // the next reduction writes `partial` again
  }
  return total;
}

INLINE float row_sum(const auto& x) { return reduce_row([](float a, float b) { return a + b; }, 0.f, x); }

INLINE float row_max(const auto& x) {
  return reduce_row([](float a, float b) { return maximum(a, b); }, -__int_as_float(0x7f800000), x);
}

INLINE float sigmoid(float x) {
  float power, reciprocal;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * -1.4426950408889634f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(1.f + power));
  return reciprocal;
}
