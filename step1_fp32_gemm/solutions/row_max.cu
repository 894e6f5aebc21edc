// A reduction must start from a value that changes nothing. For a sum that is 0, but for a maximum
// it is the lowest float: 0 wins in any row that has nothing above it.

#include "base/reduce.cuh"

constexpr int kThreads = 128;  // a warp for each row

extern "C" __global__ void row_max(const float* x, float* largest, int rows, int cols) {
  const int lane = threadIdx.x % kWarpSize;
  const size_t row = (blockIdx.x * kThreads + threadIdx.x) / kWarpSize;
  if (row >= rows) return;

  float own = -3.402823466e38f;
  for (int col = lane; col < cols; col += kWarpSize) own = fmaxf(own, x[row * cols + col]);
  own = warp_max(own);
  if (lane == 0) largest[row] = own;
}
