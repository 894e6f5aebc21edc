// A swizzle is an agreement between the writer and the reader. The copy went round `at`, so
// ldmatrix got each row's chunks in an order that depended on row % 8. Where a row of A met a row
// of B that was shuffled alike, the same products were merely added in another order.

#include "ptx/mma.cuh"

struct Tile {
  uint4 chunks[16][8];

  __device__ uint4& at(int row, int chunk) { return chunks[row][chunk ^ (row % 8)]; }

  // By one warp, from row `first` on. Zeros stand in past the last row.
  __device__ void load(const uint4* matrix, int rows, int first) {
    for (int i = threadIdx.x; i < 16 * 8; i += kWarpSize) {
      const int row = i / 8, chunk = i % 8;
      at(row, chunk) = first + row < rows ? matrix[(first + row) * 8 + chunk] : uint4{};
    }
  }
};

extern "C" __global__ void int8_scores(const uint4* A, const uint4* B, int* C, int M, int N) {
  __shared__ Tile a_tile, b_tile;
  const int top = blockIdx.y * 16, left = blockIdx.x * 16, lane = threadIdx.x;
  a_tile.load(A, M, top);
  b_tile.load(B, N, left);
  __syncwarp();

  int sums[2][4] = {};
  for (int chunk = 0; chunk < 8; chunk += 2) {
    uint32_t a[4], b[4];
    ldmatrix_x4(a, &a_tile.at(lane % 16, chunk + lane / 16));
    ldmatrix_x4(b, &b_tile.at(lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2));
    for (int n = 0; n < 2; ++n) mma<int8_t>(sums[n], a, b[2 * n], b[2 * n + 1]);
  }

  for (int n = 0; n < 2; ++n) {
    for (int i = 0; i < 4; ++i) {
      const int row = top + lane / 4 + i / 2 * 8, col = left + 8 * n + lane % 4 * 2 + i % 2;
      if (row < M && col < N) C[row * N + col] = sums[n][i];
    }
  }
}
