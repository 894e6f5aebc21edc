// A code is its nibble with one more bit on top, and the middle of 32 codes is 16. With a weight of
// each block for each lane, no lane is ever idle, and the loads of x are coalesced.

#include "base/reduce.cuh"
#include "quant/blocks.cuh"

constexpr int kThreads = 128;  // a warp for each row

// 22 bytes. Codes have five bits, and code q stands for d * (q - 16).
struct Q5_0 {
  __half d;
  uint8_t high[4];  // the top bit of code i is bit i % 8 of byte i / 8
  Nibbles low;      // its other four bits are low[i]
};

extern "C" __global__ void gemv_q5_0(const Q5_0* W, const float* x, float* y, int N, int K) {
  const int lane = lane_index(), blocks = K / kBlockSize;
  const size_t row = (blockIdx.x * kThreads + threadIdx.x) / kWarpSize;
  if (row >= N) return;

  float sum = 0.0f;
  for (int b = 0; b < blocks; ++b) {
    const Q5_0& block = W[row * blocks + b];
    const int top = block.high[lane / 8] >> (lane % 8) & 1;
    const int code = top << 4 | block.low[lane];
    sum += float(block.d) * (code - 16) * x[b * kBlockSize + lane];
  }
  sum = warp_sum(sum);
  if (lane == 0) y[row] = sum;
}
