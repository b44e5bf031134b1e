// A nibble in the low bits of 128 in bf16, or of 1024 in f16, adds itself to that number.
template <class T> INLINE Alternating decode(const unsigned* codes, auto scale, auto zero) {
  constexpr unsigned BASE = same<T, bf16> ? 0x4300 : 0x6400, ONE = same<T, bf16> ? 0x3f80 : 0x3c00;
  unsigned offset = 8;
  if constexpr (!is_none<decltype(zero)>) offset = zero & 15;
  Run run;
  UNROLL for (int i = 0; i < 4; i++) {
    unsigned pair;
    asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;" : "=r"(pair) : "r"(*codes >> 4 * i), "r"(twice(BASE)));
    run.words[i] = scale_pair<T>(fma_pair<T>(pair, twice(ONE), twice(0x8000 | BASE | offset)), scale);
  }
  return {run};
}
