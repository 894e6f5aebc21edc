// An asynchronous copy gains nothing if its wait comes next. With two stages, the next tile is
// requested before this one is multiplied. One barrier does both jobs: this tile has arrived for
// everybody, and everybody has left the stage that the request is about to fill.

#include "ptx/cp_async.cuh"

constexpr int kCols = 16, kRows = 16;  // of a tile. A block has a thread for each element
constexpr int kStages = 2;

extern "C" __global__ void gram_overlap(const float* X, float* G, int rows) {
  __shared__ float tiles[kStages][kRows][kCols];
  const int i = threadIdx.x / kCols, j = threadIdx.x % kCols;

  const auto request = [&](int step) {  // past the last row, it brings zeros
    const int row = step * kRows + i;
    cp_async(&tiles[step % kStages][i][j], X + row * kCols + j, row < rows);
    cp_async_commit();
  };

  float sum = 0;
  for (int step = 0; step < kStages - 1; ++step) request(step);
  for (int step = 0; step < ceil_div(rows, kRows); ++step) {
    cp_async_wait<kStages - 2>();
    __syncthreads();
    request(step + kStages - 1);
    const auto& tile = tiles[step % kStages];
    for (int r = 0; r < kRows; ++r) sum += tile[r][i] * tile[r][j];
  }
  cp_async_wait<0>();
  G[i * kCols + j] = sum;
}
