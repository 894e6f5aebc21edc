// Quantize: one thread turns 32 values into one block.
//
// A block's 18 bytes are no good for a store, so the threads leave their blocks in shared memory,
// and then write all of them out together as words.

#include "base/element.cuh"
#include "base/vector.cuh"
#include "quant/blocks.cuh"
#include "quant/encode_bytes.cuh"

#ifndef SYMMETRIC
#define SYMMETRIC false
#endif

constexpr int kThreads = 128;
using Values = float[kBlockSize];

// The first of the values that lie furthest from zero.
__device__ float extreme(const Values& x) {
  float found = x[0];
  for (float value : x) found = fabsf(value) > fabsf(found) ? value : found;
  return found;
}

__device__ float reciprocal(float d) { return d == 0 ? 0 : 1 / d; }

// x * r + offset, cut down to a whole number. Fusing the two steps would change a few codes. If d
// is so small that r overflows, it is stored as zero, and the codes do not matter.
__device__ int code(float x, float r, float offset) {
  return isinf(r) ? 0 : min(15, int(__fadd_rn(__fmul_rn(x, r), offset)));
}

template <typename Code>
__device__ Nibbles nibbles(const Values& x, Code code_of) {
  Nibbles codes;
  for (int j = 0; j < 16; ++j) codes.bytes[j] = code_of(x[j]) | code_of(x[j + 16]) << 4;
  return codes;
}

__device__ void encode(const Values& x, Q4_0& block) {
  if constexpr (SYMMETRIC) {  // the largest size becomes 7 or -7
    const float d = fabsf(extreme(x)) / 7;
    block = {d, nibbles(x, [&](float v) { return d == 0 ? 8 : (int(rintf(v / d)) + 8) & 15; })};
  } else {  // the extreme value becomes -8, whatever its sign
    const float d = extreme(x) / -8, r = reciprocal(d);
    block = {d, nibbles(x, [&](float v) { return code(v, r, 8.5f); })};
  }
}

__device__ void encode(const Values& x, Q4_1& block) {
  float low = x[0], high = x[0];
  for (float value : x) low = value < low ? value : low, high = value > high ? value : high;
  const float d = (high - low) / 15, r = reciprocal(d);
  block = {d, low, nibbles(x, [&](float v) { return code(v - low, r, 0.5f); })};
  if (!isfinite(float(block.m))) block.d = block.m;  // so that d alone tells a bad block
}

// Unless it is null, `first_bad` is lowered to the first block that the format cannot hold.
extern "C" __global__ void __launch_bounds__(kThreads)
    quantize(const Element* values, Block* blocks, size_t count, uint64_t* first_bad) {
  __shared__ __align__(4) Block staged[kThreads];
  const size_t first = static_cast<size_t>(blockIdx.x) * kThreads, index = first + threadIdx.x;

  if (index < count) {
    const auto loaded = load_vector<kBlockSize>(values + index * kBlockSize);
    Values x;
    float poison = 0;  // becomes a NaN if any value is a NaN or infinite
    for (int i = 0; i < kBlockSize; ++i) x[i] = loaded[i], poison += 0 * x[i];

    Block block;
    encode(x, block);
    if (isnan(poison)) block.d = poison;
    if (first_bad && !isfinite(float(block.d))) atomicMin(first_bad, index);
    staged[threadIdx.x] = block;
  }
  __syncthreads();

  // The last blocks of all may end in the middle of a word.
  const int here = min(count - first, size_t{kThreads}), words = here / 2 * sizeof(Block) / 2;
  for (int i = threadIdx.x; i < words; i += kThreads) {
    reinterpret_cast<uint32_t*>(blocks + first)[i] = reinterpret_cast<uint32_t*>(staged)[i];
  }
  if (here % 2 && threadIdx.x == 0) blocks[first + here - 1] = staged[here - 1];
}
