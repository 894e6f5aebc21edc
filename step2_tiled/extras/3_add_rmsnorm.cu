// Add a layer's result to the residual stream, and normalize the sum, in one kernel.
//
// Apart, the sum would be written and then read back. Here it is written once, for the next layer
// to add to, and the second pass finds both of its terms still in the cache.

#include "base/reduce.cuh"
#include "rows/row.cuh"

#ifndef WEIGHT
#define WEIGHT Element
#endif
using Weight = WEIGHT;

// `residual` and `sum` have no gaps between their rows, like y.
extern "C" __global__ void __launch_bounds__(kThreads, kBlocks)
    add_rmsnorm(const Element* x, Element* y, int64_t rows, int64_t cols, int64_t pitch,
                const Weight* __restrict__ weight, float eps, const Element* __restrict__ residual,
                Element* sum) {
  residual += (int64_t{blockIdx.x} * kRows + threadIdx.x / kTeam) * cols;  // this team's row

  float squares = 0.0f;
  const auto add = [&](float value, float other) {
    squares += (value + other) * (value + other);
    return value + other;
  };
  Row(x, sum, rows, cols, pitch).write(add, residual);
  const float scale = rsqrtf(block_sum<kTeam>(squares) / cols + eps);

  const auto norm = [&](float value, float other, float w) { return (value + other) * scale * w; };
  Row(x, y, rows, cols, pitch).write(norm, residual, weight);
}
