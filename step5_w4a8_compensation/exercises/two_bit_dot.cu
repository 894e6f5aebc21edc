// Weights of two bits (make it fast).
//
// This kernel multiplies one token in Q8_1 by weights of two bits, in a format that the file
// describes. It is right, but it picks out, centres and multiplies every code by itself. Make
// `block_product` take four at a time.
//
// To check it: kernelsteps check two_bit_dot

#include "base/reduce.cuh"
#include "quant/blocks.cuh"

constexpr int kThreads = 128;  // a warp for each row

// 32 codes of two bits, of which code q stands for d * (q - 2). From its lowest bits up, byte j
// holds codes j, j + 8, j + 16 and j + 24.
struct Q2 {
  float d;
  uint32_t words[2];  // bytes 0 to 3, and 4 to 7

  __device__ int code(int i) const { return words[i % 8 / 4] >> (i % 4 * 8 + i / 8 * 2) & 3; }
};

__device__ float block_product(const Q2& w, const Q8_1& a) {
  int sumi = 0;
  for (int i = 0; i < kBlockSize; ++i) sumi += (w.code(i) - 2) * a.codes[i];
  return w.d * float(a.d) * sumi;
}

extern "C" __global__ void two_bit_dot(const Q2* W, const Q8_1* x, float* y, int N, int K) {
  const int lane = lane_index(), blocks = K / kBlockSize;
  const size_t row = (blockIdx.x * kThreads + threadIdx.x) / kWarpSize;
  if (row >= N) return;

  float sum = 0.0f;
  for (int b = lane; b < blocks; b += kWarpSize) sum += block_product(W[row * blocks + b], x[b]);
  sum = warp_sum(sum);
  if (lane == 0) y[row] = sum;
}
