// Softmax: one warp per row.
//
// Every result depends on the whole row, through its largest value and its sum, so threads must
// work together. Each lane takes every 32nd element, which keeps the loads coalesced, and shuffles
// combine the lanes' 32 answers.

#include "base/element.cuh"
#include "base/reduce.cuh"

constexpr int kRows = 4;  // for each block
constexpr int kThreads = kRows * kWarpSize;
constexpr float kLowest = -3.402823466e38f;  // finite, because -inf less -inf would be a NaN

extern "C" __global__ void __launch_bounds__(kThreads)
    softmax_warp(const Element* x, Element* y, size_t rows, size_t cols) {
  const int lane = threadIdx.x % kWarpSize;
  const size_t row = static_cast<size_t>(blockIdx.x) * kRows + threadIdx.x / kWarpSize;
  if (row >= rows) return;  // whole warps leave together, so the shuffles below are safe
  x += row * cols;
  y += row * cols;

  // exp(89) overflows. Subtracting the largest value changes no result, and leaves none above 0.
  float largest = kLowest;
  for (size_t col = lane; col < cols; col += kWarpSize) largest = fmaxf(largest, x[col]);
  largest = warp_max(largest);

  float sum = 0.0f;
  for (size_t col = lane; col < cols; col += kWarpSize) sum += expf(float(x[col]) - largest);
  sum = warp_sum(sum);

  const float scale = sum == 0.0f ? 0.0f : 1.0f / sum;  // a row of nothing but -inf gives zeros
  for (size_t col = lane; col < cols; col += kWarpSize) {
    y[col] = expf(float(x[col]) - largest) * scale;
  }
}
