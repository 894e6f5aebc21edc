// dp4a: one instruction multiplies four pairs of bytes, and adds the products to an int.
//
// As in w4a16_warp, a warp copies a run of its row's blocks to shared memory. But nothing is
// decoded: a mask leaves four codes, as bytes, where dp4a wants them. A lane takes a whole block.

#include "base/reduce.cuh"
#include "gemm/tensor_types.cuh"
#include "quant/blocks.cuh"

#ifndef WORD  // the widest type that divides a row's bytes
#define WORD uint4
#endif

constexpr int kRows = 8, kTokens = 1;
constexpr int kThreads = kRows * kWarpSize;
constexpr int kRun = 128;  // blocks

__device__ float block_product(const Q4_0& w, const Q8_1& a) {
  const auto* pairs = reinterpret_cast<const uint16_t*>(&w.codes);  // not aligned for words
  int sumi = 0;
  for (int i = 0; i < 4; ++i) {
    const int nibbles = pairs[2 * i] | pairs[2 * i + 1] << 16;
    sumi = __dp4a(nibbles & 0x0f0f0f0f, a.word(i), sumi);
    sumi = __dp4a(nibbles >> 4 & 0x0f0f0f0f, a.word(i + 4), sumi);
  }
  return float(w.d) * (float(a.d) * sumi - 8 * a.sum());
}

// kCopiers threads, of which this is number `own`, copy blocks without looking at them.
template <typename Word, int kCopiers, typename T>
__device__ void copy_run(T (&run)[kRun], const T* source, int count, int own) {
#pragma unroll
  for (int i = 0; i < sizeof(run) / sizeof(Word); i += kCopiers) {
    if (i + own >= count * sizeof(T) / sizeof(Word)) continue;
    reinterpret_cast<Word*>(run)[i + own] = __ldg(reinterpret_cast<const Word*>(source) + i + own);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    w4a8_dp4a(const Q8_1* x, const Q4_0* W, const Output* bias, Output* y, int M, int N, int K) {
  __shared__ __align__(16) Q4_0 weights[kRows][kRun];
  __shared__ Q8_1 activations[kRun];  // the same for all the rows
  const int warp = threadIdx.x / kWarpSize, lane = lane_index(), blocks = K / kBlockSize;
  const size_t row = blockIdx.x * kRows + warp, token = blockIdx.y;

  float sum = 0.0f;
  for (int first = 0; first < blocks; first += kRun) {
    const int count = min(kRun, blocks - first), in_row = row < N ? count : 0;
    copy_run<WORD, kWarpSize>(weights[warp], W + row * blocks + first, in_row, lane);
    copy_run<uint32_t, kThreads>(activations, x + token * blocks + first, count, threadIdx.x);
    __syncthreads();
    for (int b = lane; b < in_row; b += kWarpSize) {
      sum += block_product(weights[warp][b], activations[b]);
    }
    __syncthreads();
  }

  sum = warp_sum(sum);
  if (lane == 0 && row < N) y[token * N + row] = sum + (bias ? float(bias[row]) : 0.0f);
}
