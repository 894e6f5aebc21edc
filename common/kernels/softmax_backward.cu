// Softmax's backward pass: dx = y (dy - Σ y dy), along each row.
//
// Like the forward pass, it reduces a row to one number and then uses that on every element. So
// both rows wait in registers in between, and each array crosses the memory bus once.

#include "rows/row_slice.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, kBlocks) TEAM_CLUSTER
    softmax_backward(const Element* y, const Element* dy, Element* dx, int64_t rows, int64_t cols) {
  const RowSlice row(team_index(), rows, cols);
  Held ys[kVectors], dys[kVectors];

  float dot[1] = {};
  for (int chunk = 0; chunk < row.chunks(); ++chunk) {
    row.hold(ys, y, chunk);
    row.hold(dys, dy, chunk);
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      for (int i = 0; i < kWidth; ++i) {
        if (row.has(chunk, v, i)) dot[0] += ys[v][i] * dys[v][i];
      }
    }
  }
  join_team();
  team_sums(dot, 0);

  // Backwards, since the last chunk is still held, and those before it may be in the cache.
  for (int chunk = row.chunks() - 1; chunk >= 0; --chunk) {
    if (chunk < row.chunks() - 1) {
      row.hold(ys, y, chunk);
      row.hold(dys, dy, chunk);
    }
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      Values result;
      for (int i = 0; i < kWidth; ++i) result[i] = ys[v][i] * (dys[v][i] - dot[0]);
      row.store(dx, chunk, v, result);
    }
  }
}
