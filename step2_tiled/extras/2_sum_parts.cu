// The second half of split-K: add up the parts' sums, and only then apply the epilogue.
//
// Each thread adds the parts of one element in their order. So the result is the same every time,
// which it would not be if the parts were added with atomics as they came.

#include "gemm/fused.cuh"
#include "ptx/dependent.cuh"

constexpr int kThreads = 128;

// `sums` is the first part, which has C's shape. Each of the others lies `apart` elements on.
extern "C" __global__ void __launch_bounds__(kThreads)
    sum_parts(Matrix<const Sum> sums, int64_t apart, int parts, Matrix<Output> C, Fused epilogue) {
  let_next_kernel_start();
  const uint64_t index = uint64_t{blockIdx.x} * kThreads + threadIdx.x, line = index / C.cols;
  const int batch = line / C.rows, row = line % C.rows, col = index % C.cols;
  wait_for_previous_kernel();
  if (batch >= C.batches) return;

  const Sum* first = sums.at(batch, row, col);
  Sum total = 0;
#pragma unroll 16
  for (int part = 0; part < parts; ++part) total += first[part * apart];
  epilogue.store(total, C, batch, row, col);
}
