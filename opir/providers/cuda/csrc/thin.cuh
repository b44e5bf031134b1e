// The thin skeleton, for products with few outputs and weights of any float type. A block works out one result: it
// takes a row through the stages, and multiplies it by one row of a weight, which it holds in registers.
//
// The shape S has: W (the weights' type), K, ROWS, THREADS, CHUNKS and VECTOR.

template <class W> struct Thin { const W* weight; long long stride; float* output; int width; };

// `early` is as in matvec.cuh.
template <class S, int N> INLINE void thin_products(bool early, const auto& prologue, const Thin<typename S::W> (&products)[N]) {
  using L = Layout<S::K, S::THREADS, S::CHUNKS, 1>;
  if (early) let_next_kernel_start();
  const int row = blockIdx.x % S::ROWS;
  int column = blockIdx.x / S::ROWS;
  const auto placed = prologue.prefetch(row, column == 0, blockIdx.x == 0);
  Thin<typename S::W> own = products[0];
  UNROLL for (int n = 1; n < N; n++) {
    if (column >= own.width) column -= own.width, own = products[n];
  }
  const Place<typename S::W, L, S::VECTOR, 0, 1> from((typename S::W*)own.weight + column * own.stride, 0);
  Values<typename S::W, L> weight;
  if (early) weight = from.load();
  else from.prefetch();
  wait_for_previous_kernel(from.at);
  const auto loaded = placed.load();
  if (!early) weight = from.load();
  issue_loads();
  const auto x = loaded.compute();
  __syncthreads();  // a stage may still be reading the reduction's shared memory
  const float sum = only_row_dot(x, weight);
  if (threadIdx.x == 0) own.output[row * own.width + column] = sum;
}
