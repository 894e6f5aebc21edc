// Between a strided matrix and one that is stored as blocks of 16 x 16, in either direction.
//
// ZN has the blocks row by row, and each block column by column. NZ is the other way round, so it
// is the ZN of the transposed matrix, and one kernel serves both.

#include "base/element.cuh"

#ifndef TO_BLOCKS
#define TO_BLOCKS true
#endif

constexpr int kSide = 16, kThreads = kSide * kSide;

struct Strided {
  Element* data;
  int64_t batch_stride, row_stride, col_stride, rows, cols;
};

// A block of threads for each block of the matrix. Beyond the matrix's edges, blocks hold zeros.
extern "C" __global__ void __launch_bounds__(kThreads)
    block_matrix(Strided plain, Element* blocks, int64_t blocks_batch_stride) {
  const uint32_t across = ceil_div(plain.cols, kSide), down = ceil_div(plain.rows, kSide);
  const uint32_t batch = blockIdx.x / (down * across), block = blockIdx.x % (down * across);
  const int row = block / across * kSide + threadIdx.x % kSide;
  const int col = block % across * kSide + threadIdx.x / kSide;

  const bool inside = row < plain.rows && col < plain.cols;
  Element* there = plain.data + batch * plain.batch_stride + row * plain.row_stride;
  Element& stored = blocks[batch * blocks_batch_stride + int64_t{block} * kThreads + threadIdx.x];
  if (TO_BLOCKS) {
    stored = inside ? there[col * plain.col_stride] : Element{};
  } else if (inside) {
    there[col * plain.col_stride] = stored;
  }
}
