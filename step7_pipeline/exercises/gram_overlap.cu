// Asynchronous in name only (make it fast).
//
// One block computes `G = X.T @ X`, for a tall X of 16 columns. Its author changed the loads to
// `cp.async`, and it became no faster. Keep a copy in flight while the threads multiply.
//
// To check it: kernelsteps check gram_overlap

#include "ptx/cp_async.cuh"

constexpr int kCols = 16, kRows = 16;  // of a tile. A block has a thread for each element
constexpr int kStages = 1;

extern "C" __global__ void gram_overlap(const float* X, float* G, int rows) {
  __shared__ float tiles[kStages][kRows][kCols];
  const int i = threadIdx.x / kCols, j = threadIdx.x % kCols;

  const auto request = [&](int step) {  // past the last row, it brings zeros
    const int row = step * kRows + i;
    cp_async(&tiles[step % kStages][i][j], X + row * kCols + j, row < rows);
    cp_async_commit();
  };

  float sum = 0;
  for (int step = 0; step < ceil_div(rows, kRows); ++step) {
    request(step);
    cp_async_wait<0>();
    __syncthreads();
    const auto& tile = tiles[step % kStages];
    for (int r = 0; r < kRows; ++r) sum += tile[r][i] * tile[r][j];
    __syncthreads();
  }
  G[i * kCols + j] = sum;
}
