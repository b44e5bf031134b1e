// The convolution skeleton, whose channels the recurrence skeleton also uses. A thread takes one channel of one token.
//
// The shape S has: TAPS (zero for no convolution), REMEMBERED (how many inputs the state holds) and SILU.

template <class T, int RANK> struct Strided {
  T* at;
  long long strides[RANK];

  INLINE T* operator()(auto... index) const {
    int dim = 0;
    T* found = at;
    ((found += index * strides[dim++]), ...);
    return found;
  }
};

// One element, as it lies in memory.
template <class T> struct Scalar {
  unsigned bits = 0;
  INLINE Scalar() {}
  INLINE Scalar(const T* from) { read<sizeof(T)>(&bits, 0, from); }
  INLINE operator float() const { return Values<T, Layout<8, 1, 1, 1>>{{bits}}[0]; }
  INLINE void store(T* to) const { write<sizeof(T)>(&bits, 0, to); }

  static INLINE Scalar nearest(float x) {
    Scalar found;
    if constexpr (same<T, float>) found.bits = __float_as_uint(x);
    else found.bits = narrow_pair<T>(x, 0.f);
    return found;
  }
};

template <class T, int RANK> INLINE auto scalar(const Strided<T, RANK>& tensor, auto... index) { return Scalar<T>(tensor(index...)); }
INLINE float scalar(None, auto...) { return 0.f; }
template <class T, int RANK> INLINE void prefetch(const Strided<T, RANK>& tensor, auto... index) { prefetch_line(tensor(index...)); }
INLINE void prefetch(None, auto...) {}

// A channel's new input `x`, and those before it. With no taps, its value is that input.
template <class S, class T> struct Channel {
  const T* x;
  long long number;
  Scalar<T> inputs[S::REMEMBERED + 1];
  float weights[S::TAPS + 1];  // the last is the bias

  INLINE void load(long long batch, const auto& state, const auto& weight, const auto& bias) {
    inputs[S::REMEMBERED] = x;
    if constexpr (S::TAPS) {
      UNROLL for (int i = 0; i < S::REMEMBERED; i++) inputs[i] = state(batch, number, i);
      UNROLL for (int i = 0; i < S::TAPS; i++) weights[i] = scalar(weight, number, i);
      weights[S::TAPS] = scalar(bias, number);
    }
  }

  INLINE float value() const {
    if constexpr (!S::TAPS) return inputs[0];
    float sum = 0.f;
    UNROLL for (int i = 0; i < S::TAPS; i++) sum = fmaf(inputs[S::REMEMBERED + 1 - S::TAPS + i], weights[i], sum);
    sum = Scalar<T>::nearest(sum + weights[S::TAPS]);
    return S::SILU ? (float)Scalar<T>::nearest(sum * sigmoid(sum)) : sum;
  }

  INLINE void remember(long long batch, const auto& state) const {
    if constexpr (S::TAPS) {
      UNROLL for (int i = 0; i < S::REMEMBERED; i++) inputs[i + 1].store(state(batch, number, i));
    }
  }
};

template <class S, class T>
INLINE void convolve(long long batches, long long channels, Strided<T, 2> x, Strided<T, 2> output, auto state, auto weight, auto bias) {
  let_next_kernel_start();
  const long long at = (long long)blockIdx.x * blockDim.x + threadIdx.x, batch = min(at / channels, batches - 1);
  Channel<S, T> channel = {x(batch, at % channels), at % channels};
  prefetch(state, batch, channel.number), prefetch(weight, channel.number), prefetch(bias, channel.number);
  wait_for_previous_kernel(channel.x);
  if (at >= batches * channels) return;
  channel.load(batch, state, weight, bias);
  Scalar<T>::nearest(channel.value()).store(output(batch, channel.number));
  channel.remember(batch, state);
}
