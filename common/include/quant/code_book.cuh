// A code book is a table of the values that codes stand for. This finds a number's nearest code.

#pragma once

#include <base/basics.cuh>

template <int kBits>
struct CodeBook {
  float values[1 << kBits];
};

// A binary search, with the bounds between neighbouring values stored level by level: the root is
// node 1, and the children of node n are 2n and 2n + 1. The nodes of one level are neighbours, so
// the first six levels have no bank conflicts, however the lanes' paths differ.
template <int kBits>
struct SearchTree {
  float bounds[1 << kBits];
  uint8_t codes[1 << kBits];  // of the leaves, from the lowest value to the highest

  __device__ int nearest(float x) const {
    int node = 1;
    for (int level = 0; level < kBits; ++level) node = 2 * node + (x > bounds[node]);
    return codes[node - (1 << kBits)];
  }
};

// A table arrives as a kernel's argument, and those are slow when the lanes want different words.
// So the block copies it to shared memory. The whole block must call this.
template <typename Table>
__device__ inline void share(Table& shared, const Table& argument) {
  for (int i = threadIdx.x; i < sizeof(Table) / 4; i += blockDim.x) {
    reinterpret_cast<int*>(&shared)[i] = reinterpret_cast<const int*>(&argument)[i];
  }
  __syncthreads();
}

// The bit at which code i starts. Of two 4-bit codes in a byte, the first has the high half.
template <int kBits>
__device__ constexpr int code_position(int i) {
  return kBits * (kBits == 4 ? i ^ 1 : i);
}

// Codes are stored for a multiple of 32 values, so that every vector of them is whole.
__device__ inline size_t padded_count(size_t count) { return (count + 31) / 32 * 32; }
