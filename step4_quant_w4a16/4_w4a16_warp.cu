// A warp per row: 32 times the threads, and loads that are wide and coalesced.
//
// Blocks of 18 bytes do not suit a wide load, but a run of them does. So the warp copies a run to
// shared memory without looking at it, and then four lanes take each block, eight weights apiece.

#include "base/element.cuh"
#include "base/reduce.cuh"
#include "base/vector.cuh"
#include "quant/blocks.cuh"

#ifndef WORD  // the widest type that divides a row's bytes
#define WORD uint4
#endif
using Word = WORD;

constexpr int kRows = 4, kTokens = 1;
constexpr int kThreads = kRows * kWarpSize;
constexpr int kRun = 128;  // blocks

extern "C" __global__ void __launch_bounds__(kThreads)
    w4a16_warp(const Element* x, const Block* W, const Element* bias, Element* y, int M, int N,
               int K) {
  __shared__ __align__(16) Block runs[kRows][kRun];
  const int warp = threadIdx.x / kWarpSize, lane = lane_index(), blocks = K / kBlockSize;
  const size_t row = blockIdx.x * kRows + warp, token = blockIdx.y;
  if (row >= N) return;  // whole warps leave together, so the shuffles below are safe

  float sum = 0.0f;
  for (int first = 0; first < blocks; first += kRun) {
    const int count = min(kRun, blocks - first);
    const Word* source = reinterpret_cast<const Word*>(W + row * blocks + first);
    for (int i = lane; i < count * sizeof(Block) / sizeof(Word); i += kWarpSize) {
      reinterpret_cast<Word*>(runs[warp])[i] = __ldg(source + i);
    }
    __syncwarp();

    const int start = lane % 4 * 8;
    for (int b = lane / 4; b < count; b += kWarpSize / 4) {
      const auto values = load_vector<8>(x + token * K + (first + b) * kBlockSize + start);
      for (int i = 0; i < 8; ++i) sum += runs[warp][b].weight(start + i) * float(values[i]);
    }
    __syncwarp();
  }

  sum = warp_sum(sum);
  if (lane == 0) y[token * N + row] = sum + (bias ? float(bias[row]) : 0.0f);
}
