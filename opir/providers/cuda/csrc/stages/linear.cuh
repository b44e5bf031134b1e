// Stages after a matrix product. The skeleton gives each product its sums, in float.

INLINE auto linear(auto sums, auto bias) {
  if constexpr (is_none<decltype(bias)>) return sums;
  else return sums + bias;
}

INLINE auto matmul(auto sums, auto bias) { return linear(sums, bias); }
INLINE auto widened_linear(auto sums, auto bias) { return linear(sums, bias); }

// An indexed product's sums already hold its biases and routing weights.
INLINE auto experts_up(auto sums) { return sums; }
INLINE auto experts_down(auto sums) { return sums; }
INLINE auto head_linear(auto sums) { return sums; }

// A scale that the stages before the product made is already in the sums.
INLINE auto scaled_linear(auto sums, auto x_scale, auto weight_scale, auto bias) {
  if constexpr (is_none<decltype(x_scale)>) return linear(sums * weight_scale, bias);
  else return linear(sums * x_scale * weight_scale, bias);
}

INLINE auto residual_add(auto x, auto residual) { return x + residual; }
INLINE auto scaled_add(auto x, auto other, float scale) { return x + other * scale; }
