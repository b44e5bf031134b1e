// Stages of the norms. The skeleton rounds each result to its dtype.

INLINE auto rms_norm(auto x, auto weight, float epsilon, auto weight_offset, auto multiply_in_fp32) {
  const auto normed = widen(x) * rsqrtf(fmaf(only_row_dot(x, x), 1.f / x.WIDTH, epsilon));
  auto offset = [=](auto factor) {
    if constexpr (is_none<decltype(weight_offset)>) return factor;
    else return factor + weight_offset;
  };
  if constexpr (is_none<decltype(weight)>) return normed;
  else if constexpr (multiply_in_fp32.value) return normed * offset(widen(weight));
  else return round_like(x, normed) * offset(weight);
}

INLINE auto fused_add_rms_norm(auto x, auto residual, auto... rest) {
  const auto total = x + residual;
  return results(rms_norm(total, rest...), total);
}
