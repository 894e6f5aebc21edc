// Fetch a box (fill in).
//
// Each block transposes one box of `x` into `y`. The stores are written. Set up the mbarrier, have
// TMA bring the box whose corner is `(top, left)`, and wait for it. The tensor map has one matrix,
// so its `batch` is 0.
//
// To check it: kernelsteps check tma_transpose

#include "base/swizzle.cuh"
#include "ptx/tma.cuh"

constexpr int kTile = 32;  // a box is 32 rows of 32 floats
constexpr int kThreads = 128;

extern "C" __global__ void tma_transpose(const __grid_constant__ TensorMap x, float* y, int rows,
                                         int cols) {
  __shared__ SwizzledTile<kTile> box;
  __shared__ Mbarrier full;
  const int top = blockIdx.y * kTile, left = blockIdx.x * kTile;

  // TODO: about ten lines.

  const int row = lane_index();
  for (int chunk = warp_index(); chunk < kRowChunks; chunk += kThreads / kWarpSize) {
    const uint4 four = box.at(row, chunk);
    const uint32_t words[4] = {four.x, four.y, four.z, four.w};
    for (int i = 0; i < 4; ++i) {
      const int col = left + 4 * chunk + i;
      if (top + row < rows && col < cols) y[col * rows + top + row] = __uint_as_float(words[i]);
    }
  }
}
