// Adds the rows of each matrix of a batch into fewer rows, always in the same order.
//
// Row p of a result is the sum of rows p, p + parts, p + 2 parts and so on. Neighbouring threads
// then read neighbouring elements, however short the rows are.

#include "base/element.cuh"

#ifndef OUTPUT
#define OUTPUT Element
#endif

constexpr int kThreads = 256;

// x is (batches, rows, cols), and `sums` is (batches, parts, cols).
extern "C" __global__ void __launch_bounds__(kThreads)
    sum_rows(const Element* __restrict__ x, OUTPUT* sums, int64_t batches, int64_t rows,
             int64_t cols, int64_t parts) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x, step = parts * cols;
  const int64_t batch = index / step;
  if (batch >= batches) return;

  x += batch * rows * cols;
  Element sum = 0;
#pragma unroll 8
  for (int64_t i = index % step; i < rows * cols; i += step) sum += x[i];
  sums[index] = static_cast<OUTPUT>(sum);
}
