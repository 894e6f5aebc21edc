// RMSNorm: divide each row by its root mean square, and multiply each column by its weight.
//
// It has the shape of softmax: reduce the row to one number, and then use that on every element.
// So it too keeps the row in registers in between, and moves the bytes that a copy would.

#include "base/reduce.cuh"
#include "rows/row.cuh"

#ifndef WEIGHT
#define WEIGHT Element
#endif
using Weight = WEIGHT;

extern "C" __global__ void __launch_bounds__(kThreads, kBlocks)
    rmsnorm(const Element* x, Element* y, int64_t rows, int64_t cols, int64_t pitch,
            const Weight* __restrict__ weight, float eps) {
  Row row(x, y, rows, cols, pitch);

  float squares = 0.0f;  // in float32 whatever the type: 256 squared is too much for float16
  row.read([&](float value) { squares += value * value; });
  const float scale = rsqrtf(block_sum<kTeam>(squares) / cols + eps);

  row.write([&](float value, float factor) { return value * scale * factor; }, weight);
}
