// The decoding stages of the weight formats. `decode` turns part of a run of 16 stored bytes into 8 neighbouring
// values of the type `Factor`, which the tensor cores multiply. A run holds PARTS of those.

template <class T> struct Dense {
  using Factor = T;
  static constexpr int PARTS = 1;
  static INLINE Run decode(const Run& stored, int) { return stored; }
};

// f16 holds every fp8 value exactly.
template <class T> struct Fp8 {
  using Factor = f16;
  static constexpr int PARTS = 2;
  static INLINE Run decode(const Run& stored, int part) {
    Run run;
    UNROLL for (int i = 0; i < 4; i++) {
      const unsigned short pair = stored.words[2 * part + i / 2] >> i % 2 * 16;
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(run.words[i]) : "h"(pair));
    }
    return run;
  }
};
