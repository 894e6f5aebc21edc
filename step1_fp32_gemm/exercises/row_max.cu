// The largest of each row (find the bug).
//
// A warp finds the largest element of each row of `x`. The simulator has no complaint, and yet some
// of the results are wrong. There is one mistake.
//
// To check it: kernelsteps check row_max

#include "base/reduce.cuh"

constexpr int kThreads = 128;  // a warp for each row

extern "C" __global__ void row_max(const float* x, float* largest, int rows, int cols) {
  const int lane = threadIdx.x % kWarpSize;
  const size_t row = (blockIdx.x * kThreads + threadIdx.x) / kWarpSize;
  if (row >= rows) return;

  float own = 0.0f;
  for (int col = lane; col < cols; col += kWarpSize) own = fmaxf(own, x[row * cols + col]);
  own = warp_max(own);
  if (lane == 0) largest[row] = own;
}
