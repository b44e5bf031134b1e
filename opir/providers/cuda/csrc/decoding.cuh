// What the stage of a packed format works with. The stage is one function, which decodes 8 neighbouring weights:
//
//   template <class T> INLINE Run decode(const unsigned* codes, auto scale, auto zero)
//
// T is f16 or bf16. `codes` is one word for a format of 4 bits, and two for one of 8. `scale` and `zero` are the
// group's, as they are stored; `zero` may be None.

// A stage may return this instead: the weights in the order 0 4 1 5 2 6 3 7, which masking a word gives for nothing.
struct Alternating { Run run; };

// A scale or a zero point as a float.
INLINE float number(bf16 x) { return __uint_as_float(x.bits << 16); }
INLINE float number(f16 x) { return Values<f16, Layout<8, 1, 1, 1>>{{x.bits}}[0]; }
INLINE float number(float x) { return x; }

// The run of f(0) to f(7), each rounded to T.
template <class T> INLINE Run eight(auto f) {
  Run run;
  UNROLL for (int i = 0; i < 4; i++) run.words[i] = narrow_pair<T>(f(2 * i), f(2 * i + 1));
  return run;
}

// A word holds a pair of T.
INLINE unsigned twice(unsigned bits) { return bits * 0x10001u; }
template <class T> INLINE float half_of(unsigned pair, int i) { return number(T{(unsigned short)(pair >> 16 * i)}); }

// a * b + c for both of a pair, rounded once. Adding -0 changes nothing.
template <class T> INLINE unsigned fma_pair(unsigned a, unsigned b, unsigned c = 0x80008000u) {
  if constexpr (same<T, bf16>) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// A pair times a scale. One that T does not hold is not rounded to T first, which would add to the error.
template <class T, class Scale> INLINE unsigned scale_pair(unsigned pair, Scale scale) {
  const float s = number(scale);
  if constexpr (same<T, Scale>) {
    return fma_pair<T>(pair, twice(scale.bits));
  } else if constexpr (same<T, bf16>) {
    const unsigned high = narrow_pair<T>(s, s);
    const float rest = s - half_of<T>(high, 0);
    return fma_pair<T>(pair, high, fma_pair<T>(pair, narrow_pair<T>(rest, rest)));
  } else {
    return narrow_pair<T>(half_of<T>(pair, 0) * s, half_of<T>(pair, 1) * s);
  }
}

// What a stage returned, as the tensor cores take it, and in the order of memory.
INLINE Run as_decoded(const Run& run) { return run; }
INLINE Run as_decoded(const Alternating& weights) { return weights.run; }
INLINE Run in_order(const Run& run) { return run; }
INLINE Run in_order(const Alternating& weights) {
  const unsigned* w = weights.run.words;
  return {__byte_perm(w[0], w[1], 0x5410), __byte_perm(w[2], w[3], 0x5410), __byte_perm(w[0], w[1], 0x7632),
          __byte_perm(w[2], w[3], 0x7632)};
}

// A run of the other factor, in the order of a stage that returns `Decoded`.
template <class Decoded> INLINE Run ordered_as(const Run& x) {
  if constexpr (!same<Decoded, Alternating>) return x;
  const unsigned* w = x.words;
  return {__byte_perm(w[0], w[2], 0x5410), __byte_perm(w[0], w[2], 0x7632), __byte_perm(w[1], w[3], 0x5410),
          __byte_perm(w[1], w[3], 0x7632)};
}
