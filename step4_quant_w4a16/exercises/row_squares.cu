// Eight codes in one load (find the bug).
//
// This kernel adds up the squares of each row's weights, which are in Q4_0. It worked until its
// author made it load several codes at once. There is one mistake.
//
// To check it: kernelsteps check row_squares

#include "base/reduce.cuh"
#include "quant/blocks.cuh"

constexpr int kThreads = 128;  // a warp for each row

// Eight of the block's codes. Which eight does not matter to a sum.
__device__ uint32_t word(const Q4_0& block, int i) {
  return reinterpret_cast<const uint32_t*>(block.codes.bytes)[i];
}

extern "C" __global__ void row_squares(const Q4_0* W, float* squares, int N, int K) {
  const int lane = lane_index(), blocks = K / kBlockSize;
  const size_t row = (blockIdx.x * kThreads + threadIdx.x) / kWarpSize;
  if (row >= N) return;

  float sum = 0.0f;
  for (int b = lane; b < blocks; b += kWarpSize) {
    const Q4_0& block = W[row * blocks + b];
    int unscaled = 0;
    for (int i = 0; i < 4; ++i) {
      const uint32_t codes = word(block, i);
      for (int shift = 0; shift < 32; shift += 4) {
        const int value = int(codes >> shift & 15) - 8;
        unscaled += value * value;
      }
    }
    sum += float(block.d) * float(block.d) * unscaled;
  }
  sum = warp_sum(sum);
  if (lane == 0) squares[row] = sum;
}
