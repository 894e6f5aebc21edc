// Write an epilogue (fill in).
//
// A is M × 16 and B is stored as N × 16. Each block is one warp, and its `mma` has left a 16 × 8
// fragment of `A @ B.T` in `sums`. Add `bias[col]` to each sum, turn negative results into zero
// (which is called ReLU), and store them in C, which is M × N.
//
// To check it: kernelsteps check linear_relu

#include "ptx/mma.cuh"

// Elements 2 * pair and the next, of a row of 16. Zeros past the last row.
__device__ uint32_t load_pair(const __half* matrix, int rows, int row, int pair) {
  return row < rows ? reinterpret_cast<const uint32_t*>(matrix)[row * 8 + pair] : 0;
}

extern "C" __global__ void linear_relu(const __half* A, const __half* B, const float* bias,
                                       float* C, int M, int N) {
  const int top = blockIdx.y * 16, left = blockIdx.x * 8;  // of this warp's fragment of C
  const int lane = threadIdx.x;

  uint32_t a[4], b[2];
  for (int i = 0; i < 4; ++i) {
    a[i] = load_pair(A, M, top + lane / 4 + i % 2 * 8, lane % 4 + i / 2 * 4);
  }
  for (int i = 0; i < 2; ++i) b[i] = load_pair(B, N, left + lane / 4, lane % 4 + i * 4);
  float sums[4] = {};
  mma<__half>(sums, a, b[0], b[1]);

  // TODO: about four lines.
}
