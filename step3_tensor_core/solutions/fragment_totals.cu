// A row of a fragment lies in four neighbouring lanes, two elements in each. So a lane adds its own
// two, and two shuffles finish the row, where a whole warp's sum takes five. The shuffles come
// before the guard, because every lane must take part. Step 6 does its softmax in this way.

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

  for (int part = 0; part < 2; ++part) {
    float total = sums[2 * part] + sums[2 * part + 1];
    total += __shfl_xor_sync(0xffffffff, total, 1);
    total += __shfl_xor_sync(0xffffffff, total, 2);
    const int row = top + lane / 4 + 8 * part;
    if (lane % 4 == 0 && row < M) totals[row] = total;
  }
}
