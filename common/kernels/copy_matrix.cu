// Copies a batch of matrices between any two layouts, converting the type and padding with zeros.
//
// This is how an array that a rung cannot read, or write, in place gets to and from one that it
// can. A tile passes through shared memory, so each side is walked along its own contiguous axis.

#include "base/element.cuh"

#ifndef OUTPUT
#define OUTPUT Element
#endif
using Output = OUTPUT;

constexpr int kTile = 64, kThreads = 256;

template <typename T>
struct Strided {
  T* data;
  int64_t batch_stride, row_stride, col_stride;  // in elements, of either sign
  int64_t rows, cols;

  // Calls visit(row, col, element, inside) for this thread's share of the tile at (top, left).
  template <typename Visit>
  __device__ void walk(int64_t batch, int64_t top, int64_t left, Visit visit) const {
    T* corner = data + batch * batch_stride + top * row_stride + left * col_stride;
    const bool along_rows = llabs(col_stride) <= llabs(row_stride);
#pragma unroll 4
    for (int first = 0; first < kTile; first += kThreads / kTile) {
      const int slow = first + threadIdx.x / kTile, fast = threadIdx.x % kTile;
      const int row = along_rows ? slow : fast, col = along_rows ? fast : slow;
      const bool inside = row < rows - top && col < cols - left;
      visit(row, col, corner + row * row_stride + col * col_stride, inside);
    }
  }
};

// One block for each tile of the destination, numbered along rows, then down, then by matrix.
extern "C" __global__ void __launch_bounds__(kThreads)
    copy_matrix(Strided<const Element> source, Strided<Output> destination) {
  __shared__ Element tile[kTile][kTile + ceil_div(4, sizeof(Element))];  // one bank of padding

  const uint32_t across = (destination.cols + kTile - 1) / kTile;
  const uint32_t down = (destination.rows + kTile - 1) / kTile;
  const int64_t left = static_cast<int64_t>(blockIdx.x % across) * kTile;
  const int64_t top = static_cast<int64_t>(blockIdx.x / across % down) * kTile;
  const int64_t batch = blockIdx.x / across / down;

  source.walk(batch, top, left, [&](int row, int col, const Element* element, bool inside) {
    tile[row][col] = inside ? __ldg(element) : Element{};
  });
  __syncthreads();
  destination.walk(batch, top, left, [&](int row, int col, Output* element, bool inside) {
    if (inside) *element = static_cast<Output>(tile[row][col]);
  });
}
