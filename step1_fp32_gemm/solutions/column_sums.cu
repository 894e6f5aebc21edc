// A warp for each row is right for summing rows, and wrong for columns: what counts is that the
// lanes are neighbours in memory. With a column for each thread they are, and no shuffle is needed.

#include "base/reduce.cuh"

constexpr int kThreads = 128;
constexpr int kColumns = kThreads;  // for each block

extern "C" __global__ void column_sums(const float* x, float* sums, int rows, int cols) {
  const int col = blockIdx.x * kColumns + threadIdx.x;
  if (col >= cols) return;

  float sum = 0.0f;
  for (size_t row = 0; row < rows; ++row) sum += x[row * cols + col];
  sums[col] = sum;
}
