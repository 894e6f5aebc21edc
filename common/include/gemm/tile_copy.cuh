// Copying a tile whose rows are 128 bytes of K from global to shared memory, 16 bytes at a time.

#pragma once

#include <gemm/matrix.cuh>
#include <gemm/tile_k.cuh>

constexpr int kChunkElements = kChunkBytes / sizeof(Element);

// Calls visit(row, chunk, source, inside) for this thread's share of a tile of kRows rows, whose
// corner is the matrix's element (top, k0). Eight neighbouring threads take one row.
template <int kRows, int kThreads, typename Visit>
__device__ inline void for_each_chunk(const Matrix<const Element>& matrix, int top, int k0,
                                      Visit visit) {
  constexpr int kRowsAtOnce = kThreads / kRowChunks;
  static_assert(kRows % kRowsAtOnce == 0, "the threads must share the tile's rows evenly");
  const int row = threadIdx.x / kRowChunks, chunk = threadIdx.x % kRowChunks;
  const int k = k0 + chunk * kChunkElements;
  const int rows_left = k < matrix.cols ? matrix.rows - (top + row) : 0;
  const Element* source = matrix.at(blockIdx.z, top + row, k);
#pragma unroll
  for (int i = 0; i < kRows; i += kRowsAtOnce, source += kRowsAtOnce * matrix.pitch) {
    visit(row + i, chunk, reinterpret_cast<const uint4*>(source), i < rows_left);
  }
}

// tile.at(row, chunk) says where each chunk goes. Zeros stand in for what lies past an edge.
template <int kThreads, int kRows, template <int> typename Tile>
__device__ inline void copy_tile(Tile<kRows>& tile, const Matrix<const Element>& matrix, int top,
                                 int k0) {
  for_each_chunk<kRows, kThreads>(matrix, top, k0,
                                  [&](int row, int chunk, const uint4* source, bool inside) {
                                    tile.at(row, chunk) = inside ? __ldg(source) : uint4{};
                                  });
}

// The plain layout: row after row.
template <int kRows>
struct __align__(kRowBytes) PlainTile {
  uint4 chunks[kRows][kRowChunks];

  __device__ uint4& at(int row, int chunk) { return chunks[row][chunk]; }
};
