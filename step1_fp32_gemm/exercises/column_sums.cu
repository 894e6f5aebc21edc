// Sum the columns (make it fast).
//
// Each block adds up `kColumns` columns of a row-major matrix, with a warp for each. The sums are
// right, but it fetches every sector eight times. Make it once. The launch follows `kThreads` and
// `kColumns`, so you may change those too.
//
// To check it: kernelsteps check column_sums

#include "base/reduce.cuh"

constexpr int kThreads = 128;
constexpr int kColumns = kThreads / kWarpSize;  // for each block

extern "C" __global__ void column_sums(const float* x, float* sums, int rows, int cols) {
  const int lane = threadIdx.x % kWarpSize;
  const int col = blockIdx.x * kColumns + threadIdx.x / kWarpSize;
  if (col >= cols) return;

  float sum = 0.0f;
  for (size_t row = lane; row < rows; row += kWarpSize) sum += x[row * cols + col];
  sum = warp_sum(sum);
  if (lane == 0) sums[col] = sum;
}
