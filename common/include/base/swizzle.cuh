// The 128-byte swizzle of gemm_swizzled, which Hopper's copy engine and tensor cores share.

#pragma once

#include <base/basics.cuh>

constexpr int kChunkBytes = 16;  // one vector load, or one row of an ldmatrix
constexpr int kRowBytes = 128;   // all 32 banks, once
constexpr int kRowChunks = kRowBytes / kChunkBytes;

// kRows rows of 128 bytes in shared memory. Chunk c of row r is kept in place c ^ (r % 8), so the
// chunks of a row, and those of a column over eight rows, all lie in different banks. The
// hardware takes r from the address, hence the alignment to eight rows.
template <int kRows>
struct __align__(8 * kRowBytes) SwizzledTile {
  uint4 chunks[kRows][kRowChunks];

  __device__ uint4& at(int row, int chunk) { return chunks[row][chunk ^ (row % 8)]; }
};
