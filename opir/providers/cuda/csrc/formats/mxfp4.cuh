// An e2m1 number whose bits are moved into a bf16 is 2^126 times too small there. One multiplication by an integer
// makes two copies of a nibble, of which a mask keeps the magnitude and the sign.
template <class T> INLINE Alternating decode(const unsigned* codes, unsigned char scale, None) {
  const unsigned power = twice(scale << 7 | (scale == 0 || scale == 255) << 6);
  Run run;
  UNROLL for (int i = 0; i < 4; i++) {
    const unsigned nibbles = *codes >> i / 2 * 8 & twice(15 << i % 2 * 4);
    const unsigned small = nibbles * (0x1040u >> i % 2 * 4) & twice(0x81c0);
    const unsigned pair = fma_pair<bf16>(fma_pair<bf16>(small, twice(0x7e80)), power);
    run.words[i] = same<T, bf16> ? pair : narrow_pair<T>(half_of<bf16>(pair, 0), half_of<bf16>(pair, 1));
  }
  return {run};
}
