// One load for both operands (find the bug).
//
// This kernel computes `C = x @ x.T`, for up to 16 rows. Since A and B are the same matrix, one
// `ldmatrix` can load both. Its author took the lines from `gemm_mma`, and one thing there does not
// carry over. Mend it without a second load.
//
// To check it: kernelsteps check gram_matrix

#include "ptx/mma.cuh"

// A row of x is `chunks` chunks, each of eight float16s. One warp does everything.
extern "C" __global__ void gram_matrix(const uint4* x, float* C, int rows, int chunks) {
  __shared__ uint4 tile[16][2];
  const int lane = threadIdx.x;

  float sums[2][4] = {};  // columns 0-7 of C, and columns 8-15
  for (int first = 0; first < chunks; first += 2) {
    const int row = lane / 2, chunk = first + lane % 2;
    tile[row][lane % 2] = row < rows && chunk < chunks ? x[row * chunks + chunk] : uint4{};
    __syncwarp();

    uint32_t words[4];
    ldmatrix_x4(words, &tile[lane % 16][lane / 16]);
    mma<__half>(sums[0], words, words[0], words[1]);
    mma<__half>(sums[1], words, words[2], words[3]);
    __syncwarp();
  }

  for (int n = 0; n < 2; ++n) {
    for (int i = 0; i < 4; ++i) {
      const int row = lane / 4 + i / 2 * 8, col = 8 * n + lane % 4 * 2 + i % 2;
      if (row < rows && col < rows) C[row * rows + col] = sums[n][i];
    }
  }
}
