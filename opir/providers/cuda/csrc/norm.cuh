// Stages of the norms. The skeleton rounds each result to its dtype.

INLINE auto rms_norm(auto x, auto weight, float epsilon, auto weight_offset, auto multiply_in_fp32) {
  const auto normed = x * rsqrtf(row_sum(x * x) * (1.f / x.WIDTH) + epsilon);
  if constexpr (is_none<decltype(weight)>) return normed;
  else if constexpr (is_none<decltype(weight_offset)>) {
    if constexpr (multiply_in_fp32.value) return normed * weight;
    else return round_like(x, normed) * weight;
  } else if constexpr (multiply_in_fp32.value) return normed * (weight + weight_offset);
  else return round_like(x, normed) * round_like(weight, weight + weight_offset);
}

INLINE auto fused_add_rms_norm(auto x, auto residual, auto... rest) {
  const auto total = round_like(x, x + residual);
  return results(rms_norm(total, rest...), total);
}
