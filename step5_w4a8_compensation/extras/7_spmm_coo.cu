// A sparse matrix times a dense one. The sparse one is a list of entries: a row, a column, a value.
//
// An entry adds a multiple of one row of B to one row of the result. A block takes a run of entries
// and a thread takes a column. Any other run may have the same rows, so sums are added atomically,
// but only when the row changes: entries that are sorted by row need few atomics.

#include "base/element.cuh"

#ifndef INDEX
#define INDEX int
#define DENSE Element
#endif

constexpr int kThreads = 128, kRun = 32;

// `sums` starts as zeros. An entry outside M x K is skipped, and lowers `first_bad`.
extern "C" __global__ void __launch_bounds__(kThreads)
    spmm_coo(const INDEX* rows, const INDEX* cols, const Element* values, size_t count,
             const DENSE* __restrict__ B, int64_t row_stride, int64_t column_stride,
             const float* scales, float* sums, int M, int N, int K, uint64_t* first_bad) {
  const int across = max(ceil_div(N, kThreads), 1),
            n = blockIdx.x % across * kThreads + threadIdx.x;
  const size_t first = static_cast<size_t>(blockIdx.x / across) * kRun;
  const size_t end = min(first + kRun, count);
  const float scale = scales && n < N ? scales[n] : 1.0f;

  float sum = 0.0f;
  for (size_t i = first; i < end; ++i) {
    const int64_t row = rows[i], col = cols[i];
    const bool has_row = 0 <= row && row < M, inside = has_row && 0 <= col && col < K;
    if (!inside && first_bad && n == 0) atomicMin(first_bad, i);
    if (inside && n < N) sum += float(values[i]) * float(B[col * row_stride + n * column_stride]);
    if (i + 1 == end || rows[i + 1] != row) {
      if (has_row && n < N) atomicAdd(&sums[row * N + n], sum * scale);
      sum = 0.0f;
    }
  }
}
