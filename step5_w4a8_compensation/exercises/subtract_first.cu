// No compensation needed (find the bug).
//
// This kernel multiplies Q4_0 by one token in Q8_1. It takes the 8 off the codes first, so it needs
// no compensation term. It is exactly right for rows with no negative weight, and a little wrong
// for the others. There is one mistake.
//
// To check it: kernelsteps check subtract_first

#include "base/reduce.cuh"
#include "quant/blocks.cuh"

constexpr int kThreads = 128;  // a warp for each row

// Four codes, a byte each, as the signed bytes -8 to 7.
__device__ int centred(int codes) { return codes - 0x08080808; }

extern "C" __global__ void subtract_first(const Q4_0* W, const Q8_1* x, float* y, int N, int K) {
  const int lane = lane_index(), blocks = K / kBlockSize;
  const size_t row = (blockIdx.x * kThreads + threadIdx.x) / kWarpSize;
  if (row >= N) return;

  float sum = 0.0f;
  const int i = lane % 4;  // four lanes share a block, with eight weights each
  for (int b = lane / 4; b < blocks; b += kWarpSize / 4) {
    const Q4_0& w = W[row * blocks + b];
    const auto* pairs = reinterpret_cast<const uint16_t*>(w.codes.bytes);
    const int nibbles = pairs[2 * i] | pairs[2 * i + 1] << 16;
    int sumi = __dp4a(centred(nibbles & 0x0f0f0f0f), x[b].word(i), 0);
    sumi = __dp4a(centred(nibbles >> 4 & 0x0f0f0f0f), x[b].word(i + 4), sumi);
    sum += float(w.d) * float(x[b].d) * sumi;
  }
  sum = warp_sum(sum);
  if (lane == 0) y[row] = sum;
}
