// Stages of quantisation. They return quotients; the skeleton rounds and saturates them.

// x / divisor as IEEE rounds it, for a divisor of ordinary size. The reciprocal is worked out once for a row.
INLINE float quotient(float x, float divisor) {
  float guess;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(guess) : "f"(divisor));
  const float refined = fmaf(guess, fmaf(-divisor, guess, 1.f), guess), reciprocal = refined == refined ? refined : guess;
  const float rough = x * reciprocal, exact = fmaf(fmaf(-divisor, rough, x), reciprocal, rough);
  return fabsf(exact) > 0.f ? exact : rough;  // infinities and signed zeros do not survive the correction
}

INLINE auto static_quant(auto x, auto scale) {
  const float size = fabsf(scale[0]), shift = size < 0x1p-64f ? 0x1p64f : size > 0x1p64f ? 0x1p-64f : 1.f;
  return map([&](float value) { return quotient(value * shift, scale[0] * shift); }, x);
}

// The bits of the largest magnitude among runs `first` to `last`. As integers they order alike, with NaN on top.
template <class T, class L> INLINE unsigned largest_bits(const Values<T, L>& x, int first, int last) {
  Values<T, Layout<8, 1, 1, 1>> top = {};
  UNROLL for (int word = first * 8 / x.PER_WORD; word < (last + 1) * 8 / x.PER_WORD; word++) {
    if constexpr (sizeof(T) == 4) top.words[0] = max(top.words[0], x.words[word] & 0x7fffffff);
    else top.words[0] = __vmaxu2(top.words[0], x.words[word] & 0x7fff7fff);
  }
  return max(__float_as_uint(top[0]), __float_as_uint(top[1]));
}

template <class T, class L> INLINE auto dynamic_quant(Values<T, L> x, auto group, auto scale_ub, int limit) {
  const auto larger = [](unsigned a, unsigned b) { return max(a, b); };
  float scales[L::CHUNKS];
  UNROLL for (int run = 0; run < L::CHUNKS; run++) {
    unsigned bits;
    if constexpr (!is_none<decltype(group)>) {
      bits = reduce_lanes<group.value / 8>(larger, largest_bits(x, run, run));
    } else if (run == 0) {
      unsigned own[] = {largest_bits(without_padding(x), 0, L::CHUNKS - 1)};
      bits = reduce_team<L>(larger, own);
    } else {
      scales[run] = scales[0];
      continue;
    }
    float largest = minimum(__uint_as_float(bits), 0x1.fffffep127f);
    if constexpr (!is_none<decltype(scale_ub)>) largest = minimum(largest, scale_ub[0]);
    scales[run] = maximum(quotient(largest, limit), 0x1p-60f);
  }
  const auto scale = generate<L>([&](int i) { return scales[i / 8]; });
  return results(map([](float value, float by) { return quotient(value, by); }, x, scale), scale);
}
