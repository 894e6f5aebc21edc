// Softmax: a block per row, and the row in registers.
//
// A warp per row reads the row three times, and a long row has left the cache before the second.
// A whole block has registers enough to keep it, so each byte is read once, in vectors. The price
// is that warps must now combine their answers, which they do through shared memory.

#include "base/reduce.cuh"
#include "rows/row.cuh"

constexpr float kLowest = -3.402823466e38f;  // finite, because -inf less -inf would be a NaN

extern "C" __global__ void __launch_bounds__(kThreads, kBlocks)
    softmax_block(const Element* x, Element* y, int64_t rows, int64_t cols, int64_t pitch) {
  Row row(x, y, rows, cols, pitch);

  float largest = kLowest;
  row.read([&](float value) { largest = fmaxf(largest, value); });
  largest = block_max<kTeam>(largest);

  // __expf is the hardware's own exponential: fewer instructions than expf, and a few bits worse.
  float sum = 0.0f;
  row.read([&](float value) { sum += __expf(value - largest); });
  sum = block_sum<kTeam>(sum);

  const float scale = sum == 0.0f ? 0.0f : 1.0f / sum;  // a row of nothing but -inf gives zeros
  row.write([&](float value) { return __expf(value - largest) * scale; });
}
