// Stages of the gated activations.

INLINE auto silu_and_mul(auto gate, auto up) {
  return round_like(gate, map([](float g) { return g * sigmoid(g); }, gate)) * up;
}

INLINE auto gelu_and_mul(auto gate, auto up, bool tanh) {
  auto gelu = [=](float g) {
    // (1 + tanh(u)) / 2 is sigmoid(2 u).
    if (tanh) return g * sigmoid(g * fmaf(g * g, 0.07135481627260025f, 1.5957691216057308f));
    return g * 0.5f * (1.f + erff(g * 0.7071067811865476f));
  };
  return round_like(gate, map(gelu, gate)) * up;
}
