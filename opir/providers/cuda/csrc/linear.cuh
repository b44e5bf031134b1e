// Stages after a matrix product. The skeleton gives `linear` its sums, in float.

INLINE auto linear(auto sums, auto bias) {
  if constexpr (is_none<decltype(bias)>) return sums;
  else return sums + bias;
}

INLINE auto residual_add(auto x, auto residual) { return x + residual; }
