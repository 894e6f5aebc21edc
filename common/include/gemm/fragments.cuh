// Writing out accumulators that lie in registers as mma and wgmma leave them.
//
// A fragment is 16 x 8 values spread over a warp. Lane l holds four: columns 2 * (l % 4) and the
// next, in row l / 4 and in the row eight below. A strip is fragments side by side.

#pragma once

#include <gemm/matrix.cuh>
#include <gemm/tensor_types.cuh>

// Two neighbouring outputs, moved by one instruction.
struct __align__(2 * sizeof(Output)) OutputPair {
  Output left, right;
};

// Calls visit(row, col, left, right) for each pair of values that this lane holds.
template <typename T, int kCount, typename Visit>
__device__ inline void for_each_pair(T (&strip)[kCount][4], Visit visit) {
  const int row = lane_index() / 4, col = lane_index() % 4 * 2;
#pragma unroll
  for (int n = 0; n < kCount; ++n) {
    visit(row, 8 * n + col, strip[n][0], strip[n][1]);
    visit(row + 8, 8 * n + col, strip[n][2], strip[n][3]);
  }
}

// The usual epilogue: alpha * strip + beta * C, for the strip whose corner is C's (top, left).
struct Blend {
  Sum alpha, beta;

  template <int kCount>
  __device__ auto& apply(Sum (&strip)[kCount][4], const Matrix<Output>& C, int batch, int top,
                         int left) const {
    if (alpha != 1) {
      for_each_pair(strip, [&](int, int, Sum& x, Sum& y) {
        x *= alpha;
        y *= alpha;
      });
    }
    if (beta == 0) return strip;  // C may hold anything, NaN included
    for_each_pair(strip, [&](int row, int col, Sum& x, Sum& y) {
      if (!C.contains(top + row, left + col)) return;
      const OutputPair old = *reinterpret_cast<OutputPair*>(C.at(batch, top + row, left + col));
      x += beta * static_cast<Sum>(old.left);
      y += beta * static_cast<Sum>(old.right);
    });
    return strip;
  }
};

// Applies an epilogue, and writes the results to C straight from the registers.
template <int kCount, typename Epilogue>
__device__ inline void store_strip(Sum (&strip)[kCount][4], const Matrix<Output>& C, int batch,
                                   int top, int left, const Epilogue& epilogue) {
  for_each_pair(epilogue.apply(strip, C, batch, top, left),
                [&](int row, int col, Output x, Output y) {
                  if (!C.contains(top + row, left + col)) return;
                  *reinterpret_cast<OutputPair*>(C.at(batch, top + row, left + col)) = {x, y};
                });
}
