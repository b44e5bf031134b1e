// Writing a packed weight out in 16 bits. A thread decodes the same run of 8 columns in each of a few rows.

// Where the scales or the zero points of a stack of matrices lie. T is None where there are none.
template <class T> struct Grid {
  const T* at;
  long long matrix_stride, row_stride, column_stride;

  INLINE T operator()(unsigned matrix, unsigned row, unsigned column) const {
    if constexpr (is_none<T>) return {};
    else return at[matrix * matrix_stride + row * row_stride + column * column_stride];
  }
};

template <class S, class Format, class Scale, class Zero>
INLINE void unpack(Grid<unsigned char> codes, Grid<Scale> scales, Grid<Zero> zeros, typename S::T* out, unsigned count) {
  constexpr unsigned RUNS = S::K / 8, BANDS = (S::N + S::ROWS - 1) / S::ROWS;
  const unsigned long long item = (unsigned long long)blockIdx.x * blockDim.x + threadIdx.x;
  const unsigned run = item % RUNS, first = item / RUNS % BANDS * S::ROWS, matrix = item / RUNS / BANDS;
  let_next_kernel_start();
  wait_for_previous_kernel(out);
  if (matrix >= count) return;

  unsigned words[S::ROWS][Format::BITS / 4] = {};
  Scale scale[S::ROWS];
  Zero zero[S::ROWS];
  UNROLL for (int i = 0; i < S::ROWS; i++) {
    const unsigned row = min(first + i, S::N - 1u);
    const unsigned char* from = codes.at + matrix * codes.matrix_stride + row * codes.row_stride + run * Format::BITS;
    UNROLL for (int at = 0; at < Format::BITS; at += S::VECTOR) read<S::VECTOR>(words[i], at, from + at);
    scale[i] = scales(matrix, row / S::GROUP_ROWS, 8 * run / S::GROUP);
    zero[i] = zeros(matrix, row / S::GROUP_ROWS, 8 * run / S::GROUP);
  }
  UNROLL for (int i = 0; i < S::ROWS; i++) {
    const Run weights = in_order(Format::template decode<typename S::T>(+words[i], scale[i], zero[i]));
    if (first + i < S::N) write<16>(weights.words, 0, out + ((long long)matrix * S::N + first + i) * S::K + 8 * run);
  }
}
