// Quantize with a code book: divide a block by its largest magnitude, then find the nearest values.
//
// The array is taken as one long row. A thread holds 16 neighbours in registers, and a team of
// threads holds a block, so memory is read once although the block is passed over twice.

#include "base/element.cuh"
#include "base/magnitude.cuh"
#include "base/reduce.cuh"
#include "base/vector.cuh"
#include "quant/code_book.cuh"

#ifndef BITS
#define BITS 4
#define BLOCK_SIZE 64
#endif

constexpr int kBits = BITS, kBlock = BLOCK_SIZE;
constexpr int kEach = 16, kTeam = kBlock / kEach;
constexpr int kThreads = kTeam > kWarpSize ? kTeam : 256;  // small teams share a block of threads
constexpr int kChunk = kThreads * kEach;
constexpr float kSmallest = 1.17549435e-38f;  // below this, 1 / absmax could be infinite

// `offset`, unless it is null, is first taken from every value. With no `scales` nothing is
// divided. Unless it is null, `first_bad` is lowered to the first block with a NaN or an infinity.
extern "C" __global__ void __launch_bounds__(kThreads)
    quantize_blockwise(const Element* x, const float* offset, uint8_t* codes, float* scales,
                       size_t count, uint64_t* first_bad,
                       const __grid_constant__ SearchTree<kBits> argument) {
  __shared__ SearchTree<kBits> tree;
  share(tree, argument);
  const float centre = offset ? *offset : 0.0f;

  for (size_t chunk = blockIdx.x; chunk * kChunk < count; chunk += gridDim.x) {
    const size_t first = chunk * kChunk + threadIdx.x * kEach;
    float values[kEach], absmax = 0.0f;
    if (first + kEach <= count) {
      const auto loaded = load_vector<kEach>(x + first);
      for (int i = 0; i < kEach; ++i) values[i] = float(loaded[i]) - centre;
    } else {  // the last block is filled up with zeros
      for (int i = 0; i < kEach; ++i)
        values[i] = first + i < count ? float(x[first + i]) - centre : 0;
    }
    for (int i = 0; i < kEach; ++i) absmax = larger_magnitude(absmax, fabsf(values[i]));
    absmax = block_reduce<kTeam>(absmax, larger_magnitude);
    if (threadIdx.x % kTeam == 0 && first < count) {
      if (scales) scales[first / kBlock] = absmax;
      if (first_bad && !isfinite(absmax)) atomicMin(first_bad, first / kBlock);
    }

    const float inverse = !scales ? 1.0f : absmax >= kSmallest ? 1.0f / absmax : 0.0f;
    Vector<uint32_t, kEach * kBits / 32> words = {};
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int bit = code_position<kBits>(i);
      words[bit / 32] |= tree.nearest(values[i] * inverse) << bit % 32;
    }
    if (first < padded_count(count)) {
      store_vector(reinterpret_cast<uint32_t*>(codes + first * kBits / 8), words);
    }
  }
}
