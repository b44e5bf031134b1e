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

INLINE auto gated_rms_norm(auto x, auto gate, auto weight, float epsilon) {
  return rms_norm(x, weight, epsilon, None{}, Constant<false>{}) * map([](float g) { return g * sigmoid(g); }, gate);
}

INLINE auto layer_norm(auto x, auto weight, auto bias, float epsilon, auto multiply_in_fp32) {
  // A true division, so that a row of equal values is centred to zeros. The two sums are different instances of
  // only_row_dot, so each has shared memory of its own.
  const auto centred = widen(x) - only_row_dot(x, 1.f) / x.WIDTH;
  const auto exact = centred * rsqrtf(fmaf(only_row_dot(centred, centred), 1.f / x.WIDTH, epsilon));
  const auto scaled = [&](auto normed) {
    if constexpr (is_none<decltype(weight)>) return normed;
    else return normed * weight;
  };
  const auto shifted = [&](auto normed) {
    if constexpr (is_none<decltype(bias)>) return scaled(normed);
    else return scaled(normed) + bias;
  };
  if constexpr (multiply_in_fp32.value) return shifted(exact);
  else return shifted(round_like(x, exact));
}

INLINE auto rms_norm_backward(auto x, auto grad, auto weight, float epsilon, auto residual_grad, auto weight_offset,
                              auto multiply_in_fp32) {
  const float scale = rsqrtf(fmaf(only_row_dot(x, x), 1.f / x.WIDTH, epsilon));
  const auto normed = widen(x) * scale;
  const auto by_normed = [&] {
    if constexpr (is_none<decltype(weight)>) return widen(grad);
    else if constexpr (is_none<decltype(weight_offset)>) return widen(grad) * weight;
    else if constexpr (decltype(multiply_in_fp32)::value) return widen(grad) * (widen(weight) + weight_offset);
    else return widen(grad) * (weight + weight_offset);
  }();
  between_reductions(x);
  const auto by_x = (by_normed - normed * (only_row_dot(by_normed, normed) * (1.f / x.WIDTH))) * scale;
  const auto terms = [&] {
    if constexpr (decltype(multiply_in_fp32)::value) return widen(grad) * normed;
    else return widen(grad) * round_like(x, normed);
  }();
  if constexpr (is_none<decltype(residual_grad)>) return results(by_x, terms);
  else return results(by_x + residual_grad, terms);
}
