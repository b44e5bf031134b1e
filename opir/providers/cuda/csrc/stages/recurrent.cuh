// The stage of the delta rule. The skeleton computes the output, and rounds it.

INLINE auto gated_delta_rule(auto output) { return output; }
