// Add up a fragment's rows (fill in).
//
// A is M × 16 and B is stored as 8 × 16. Each block is one warp, and its `mma` has left 16 rows of
// `A @ B.T` in `sums`. Store the total of each row in `totals`, without using shared memory. The
// softmax of step 6 is built on this.
//
// To check it: kernelsteps check fragment_totals

#include "ptx/mma.cuh"

// Elements 2 * pair and the next, of a row of 16. Zeros past the last row.
__device__ uint32_t load_pair(const __half* matrix, int rows, int row, int pair) {
  return row < rows ? reinterpret_cast<const uint32_t*>(matrix)[row * 8 + pair] : 0;
}

extern "C" __global__ void fragment_totals(const __half* A, const __half* B, float* totals, int M) {
  const int top = blockIdx.x * 16;  // of this warp's rows
  const int lane = threadIdx.x;

  uint32_t a[4], b[2];
  for (int i = 0; i < 4; ++i) {
    a[i] = load_pair(A, M, top + lane / 4 + i % 2 * 8, lane % 4 + i / 2 * 4);
  }
  for (int i = 0; i < 2; ++i) b[i] = load_pair(B, 8, lane / 4, lane % 4 + i * 4);
  float sums[4] = {};
  mma<__half>(sums, a, b[0], b[1]);

  // TODO: about seven lines.
}
