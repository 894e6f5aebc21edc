// Multiply by a format that you have not met (fill in).
//
// ggml's Q5_0 has codes of five bits, and the struct in the file says where they are. Compute `y =
// W @ x` for one token, a matrix-vector product or GEMV, and decode as you go. W is N × K, in
// row-major blocks of 32 weights. Each lane must sum its part of a row.
//
// To check it: kernelsteps check gemv_q5_0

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
  // TODO: about six lines.
  sum = warp_sum(sum);
  if (lane == 0) y[row] = sum;
}
