// Filling block_product's tiles from a matrix with any strides, and on any boundary.

#pragma once

#include <gemm/block_product.cuh>

inline namespace block_product {

// A as M x K, or B as N x K.
struct Operand {
  const Element* data;
  int64_t row_stride, k_stride;
  int rows, K;

  // The fast way, for rows that are whole, aligned chunks.
  template <int kRows>
  __device__ void copy(SwizzledTile<kRows>& tile, int top, int k0) const {
    const Matrix<const Element> matrix{data, row_stride, 0, 1, rows, K};
    for_each_chunk<kRows, kThreads>(matrix, top, k0,
                                    [&](int row, int chunk, const uint4* source, bool inside) {
                                      fetch_chunk(tile.at(row, chunk), source, inside);
                                    });
  }

  // Element by element. Neighbouring threads follow the axis whose elements lie closer together.
  template <int kRows>
  __device__ void gather(SwizzledTile<kRows>& tile, int top, int k0) const {
    const bool down = llabs(row_stride) < llabs(k_stride);
#pragma unroll 2
    for (int i = threadIdx.x; i < kRows * kRowChunks; i += kThreads) {
      const int row = down ? i % kRows : i / kRowChunks, chunk = down ? i / kRows : i % kRowChunks;
      const int k = k0 + chunk * kChunkElements, left = top + row < rows ? K - k : 0;
      const Element* first = data + (top + row) * row_stride + k * k_stride;
      Chunk values;
      for (int e = 0; e < kChunkElements; ++e) {
        values[e] = e < left ? first[e * k_stride] : Element{};
      }
      (Chunk&)tile.at(row, chunk) = values;
    }
  }
};

}  // namespace block_product
