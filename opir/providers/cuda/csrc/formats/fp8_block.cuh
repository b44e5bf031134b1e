// f16 holds every fp8 value exactly.
template <class T> INLINE Run decode(const unsigned* codes, auto scale, None) {
  return eight<T>([&](int i) {
    unsigned pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((unsigned short)(codes[i / 4] >> i / 2 % 2 * 16)));
    return half_of<f16>(pair, i % 2) * number(scale);
  });
}
