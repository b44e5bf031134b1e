// Stages of the activations.

INLINE auto relu(auto x) { return map([](float value) { return maximum(value, 0.f); }, x); }
INLINE auto squared_relu(auto x) { return relu(x) * relu(x); }
INLINE auto silu(auto x) { return map([](float value) { return value * sigmoid(value); }, x); }
INLINE auto silu_and_mul(auto gate, auto up) { return round_like(gate, silu(gate)) * up; }

INLINE auto clamped_silu_and_mul(auto gate, auto up, float alpha, float limit) {
  const auto g = round_like(gate, map([=](float x) { return minimum(x, limit); }, gate));
  const auto u = round_like(up, map([=](float x) { return minimum(maximum(x, -limit), limit); }, up));
  return (u + 1.f) * (g * round_like(g, map([](float x) { return sigmoid(x); }, g * alpha)));
}

// The normal distribution function to within 1e-7, in half the instructions of erff. The polynomial is a
// minimax fit to the base-2 logarithm of the tail on [0, 6.5], and falls to minus infinity beyond.
INLINE float normal_cdf(float x) {
  constexpr float fit[] = {-1.19632544e-06f, 1.99478739e-05f, -9.49517801e-05f, -0.000354166489f, 0.00734223098f,
                           -0.052684952f, -0.459147426f, -1.15111237f, -0.99999986f};
  float logarithm = fit[0];
  UNROLL for (int i = 1; i < 9; i++) logarithm = fmaf(logarithm, fabsf(x), fit[i]);
  const float tail = power_of_two(logarithm);
  return x < 0.f ? tail : 1.f - tail;
}

INLINE auto gelu(auto x, bool tanh) {
  // (1 + tanh(u)) / 2 is sigmoid(2 u).
  const auto share = [=](float g) {
    return tanh ? sigmoid(g * fmaf(g * g, 0.07135481627260025f, 1.5957691216057308f)) : normal_cdf(g);
  };
  return map([=](float g) { return g * share(g); }, x);
}

INLINE auto gelu_and_mul(auto gate, auto up, bool tanh) { return round_like(gate, gelu(gate, tanh)) * up; }

// For the activation gate * share, where `slope` is the derivative of the share.
INLINE auto gated_backward(auto gate, auto up, auto grad, auto share, auto slope) {
  return results(widen(grad) * up * (share + widen(gate) * slope), widen(grad) * (widen(gate) * share));
}

INLINE auto silu_and_mul_backward(auto gate, auto up, auto grad) {
  const auto share = map([](float g) { return sigmoid(g); }, gate);
  return gated_backward(gate, up, grad, share, share * (1.f - share));
}

INLINE auto gelu_and_mul_backward(auto gate, auto up, auto grad, bool tanh) {
  if (!tanh) {
    const auto share = map([](float g) { return normal_cdf(g); }, gate);
    const auto density = [](float g) { return 0.3989422804014327f * power_of_two(g * g * -0.7213475204444817f); };
    return gated_backward(gate, up, grad, share, map(density, gate));
  }
  const auto near = map([](float g) { return minimum(maximum(g, -20.f), 20.f); }, gate);
  const auto share = map([](float g) { return sigmoid(g); }, near * (near * near * 0.07135481627260025f + 1.5957691216057308f));
  const auto slope = share * (1.f - share) * (near * near * 0.21406444881780073f + 1.5957691216057308f);
  return gated_backward(gate, up, grad, share, slope);
}
