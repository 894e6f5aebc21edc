// Step 4's dequantize.cu for any format that has a trait: see quant/block_format.cuh.

#include "base/element.cuh"
#include "base/vector.cuh"

#ifndef BLOCK
#include "quant/q5_0.cuh"
#define BLOCK Q5_0
#endif
using Block = BLOCK;

constexpr int kThreads = 256;
constexpr int kWidth = 16 / sizeof(Element);       // weights in a vector
constexpr int kSharing = Block::kValues / kWidth;  // threads that work on one block of weights
constexpr int kVectors = 4;                        // for each thread, to keep loads in flight
constexpr int kBlocks = kThreads / kSharing * kVectors;  // of weights, for these threads
static_assert(Block::kValues % kWidth == 0 && kThreads % kSharing == 0,
              "blocks must divide evenly");

extern "C" __global__ void __launch_bounds__(kThreads)
    dequantize_blocks(const Block* __restrict__ blocks, Element* __restrict__ values,
                      size_t count) {
  const size_t first = static_cast<size_t>(blockIdx.x) * kBlocks + threadIdx.x / kSharing;
  const int start = threadIdx.x % kSharing * kWidth;

  Vector<Element, kWidth> results[kVectors];
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    const Block& block = blocks[min(first + v * (kBlocks / kVectors), count - 1)];
    for (int i = 0; i < kWidth; ++i) results[v][i] = block.weight(start + i);
  }
  for (int v = 0; v < kVectors; ++v) {
    const size_t index = first + v * (kBlocks / kVectors);
    if (index < count) store_vector(values + index * Block::kValues + start, results[v]);
  }
}
