// Two rows of 64 bytes go once round the banks, so rows 0 and 1 never meet, but rows 0, 2, 4 and 6
// do. Those four need four different places, and row / 2 % 4 numbers them. An H100 has this pattern
// built in too, as its 64-byte swizzle.

#include "ptx/mma.cuh"

struct Tile {
  uint4 chunks[16][4];

  __device__ uint4& at(int row, int chunk) { return chunks[row][chunk ^ (row / 2 % 4)]; }

  // By one warp, from row `first` on. Zeros stand in past the last row.
  __device__ void load(const uint4* matrix, int rows, int first) {
    for (int i = threadIdx.x; i < 16 * 4; i += kWarpSize) {
      const int row = i / 4, chunk = i % 4;
      at(row, chunk) = first + row < rows ? matrix[(first + row) * 4 + chunk] : uint4{};
    }
  }
};

extern "C" __global__ void short_rows(const uint4* A, const uint4* B, float* C, int M, int N) {
  __shared__ Tile a_tile, b_tile;
  const int top = blockIdx.y * 16, left = blockIdx.x * 16, lane = threadIdx.x;
  a_tile.load(A, M, top);
  b_tile.load(B, N, left);
  __syncwarp();

  float sums[2][4] = {};
  for (int chunk = 0; chunk < 4; chunk += 2) {
    uint32_t a[4], b[4];
    ldmatrix_x4(a, &a_tile.at(lane % 16, chunk + lane / 16));
    ldmatrix_x4(b, &b_tile.at(lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2));
    for (int n = 0; n < 2; ++n) mma<__half>(sums[n], a, b[2 * n], b[2 * n + 1]);
  }

  for (int n = 0; n < 2; ++n) {
    for (int i = 0; i < 4; ++i) {
      const int row = top + lane / 4 + i / 2 * 8, col = left + 8 * n + lane % 4 * 2 + i % 2;
      if (row < M && col < N) C[row * N + col] = sums[n][i];
    }
  }
}
