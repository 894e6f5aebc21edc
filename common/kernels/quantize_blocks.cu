// Step 4's quantize.cu for any format that has a trait: see quant/block_format.cuh.

#include "base/element.cuh"
#include "base/vector.cuh"

#ifndef BLOCK
#include "quant/q5_0.cuh"
#define BLOCK Q5_0
#endif
using Block = BLOCK;

constexpr int kThreads = 128;

// Unless it is null, `first_bad` is lowered to the first block that the format cannot hold.
extern "C" __global__ void __launch_bounds__(kThreads)
    quantize_blocks(const Element* values, Block* blocks, size_t count, uint64_t* first_bad) {
  __shared__ __align__(4) Block staged[kThreads];
  const size_t first = static_cast<size_t>(blockIdx.x) * kThreads, index = first + threadIdx.x;

  if (index < count) {
    const auto loaded = load_vector<Block::kValues>(values + index * Block::kValues);
    Block::Values x;
    bool finite = true;
    for (int i = 0; i < Block::kValues; ++i) {
      x[i] = loaded[i];
      finite &= isfinite(x[i]);
    }

    Block block;
    if (!block.encode(x) || !finite) {
      block.spoil();
      if (first_bad) atomicMin(first_bad, index);
    }
    staged[threadIdx.x] = block;
  }
  __syncthreads();

  // The blocks leave as words, but the last of all may end in the middle of one.
  const int bytes = min(count - first, size_t{kThreads}) * sizeof(Block);
  for (int i = threadIdx.x; i < bytes / 4; i += kThreads) {
    reinterpret_cast<uint32_t*>(blocks + first)[i] = reinterpret_cast<uint32_t*>(staged)[i];
  }
  if (const int i = bytes / 4 * 4 + threadIdx.x; i < bytes) {
    reinterpret_cast<uint8_t*>(blocks + first)[i] = reinterpret_cast<uint8_t*>(staged)[i];
  }
}
