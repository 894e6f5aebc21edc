// A box that stops at a matrix's edge leaves rows of its tile unwritten, which wgmma still reads.

#pragma once

#include <base/swizzle.cuh>

// Writes zeros to a tile's rows from `row` on. kThreads threads share the work, and `thread` is
// this one's number among them.
template <int kThreads, typename Tile>
__device__ inline void clear_from(Tile& tile, int row, unsigned thread = threadIdx.x) {
  uint4* chunks = reinterpret_cast<uint4*>(&tile);
#pragma unroll 1
  for (int i = row * kRowChunks + thread; i < sizeof(Tile) / kChunkBytes; i += kThreads) {
    chunks[i] = {};
  }
}
