// Dequantize: most of the bytes are the results, so each thread makes one vector of those.

#include "base/element.cuh"
#include "base/vector.cuh"
#include "quant/blocks.cuh"

constexpr int kThreads = 256;
constexpr int kWidth = 16 / sizeof(Element);  // weights in a vector
constexpr int kVectors = 4;  // for each thread, so that several loads are in flight
constexpr int kBlocks = kThreads * kVectors * kWidth / kBlockSize;  // of weights, for these threads

extern "C" __global__ void __launch_bounds__(kThreads)
    dequantize(const Block* __restrict__ blocks, Element* __restrict__ values, size_t count) {
  constexpr int kSharing = kBlockSize / kWidth;  // threads that work on one block of weights
  const size_t first = static_cast<size_t>(blockIdx.x) * kBlocks + threadIdx.x / kSharing;
  const int start = threadIdx.x % kSharing * kWidth;

  Vector<Element, kWidth> results[kVectors];
  for (int v = 0; v < kVectors; ++v) {
    const Block& block = blocks[min(first + v * (kBlocks / kVectors), count - 1)];
    for (int i = 0; i < kWidth; ++i) results[v][i] = block.weight(start + i);
  }
  for (int v = 0; v < kVectors; ++v) {
    const size_t index = first + v * (kBlocks / kVectors);
    if (index < count) store_vector(values + index * kBlockSize + start, results[v]);
  }
}
