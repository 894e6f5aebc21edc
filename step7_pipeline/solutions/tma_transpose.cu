// One thread sets the barrier up, and the block meets so that nobody uses it sooner. Then that
// thread announces the bytes and asks for the box, and all wait for phase 0 to end. A box that
// hangs over an edge still counts in full, since TMA delivers the zeros too.

#include "base/swizzle.cuh"
#include "ptx/tma.cuh"

constexpr int kTile = 32;  // a box is 32 rows of 32 floats
constexpr int kThreads = 128;

extern "C" __global__ void tma_transpose(const __grid_constant__ TensorMap x, float* y, int rows,
                                         int cols) {
  __shared__ SwizzledTile<kTile> box;
  __shared__ Mbarrier full;
  const int top = blockIdx.y * kTile, left = blockIdx.x * kTile;

  if (threadIdx.x == 0) {
    full.init(1);
    publish_mbarriers();
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    full.arrive_expecting(sizeof(box));
    tma_load(&box, x, 0, top, left, full);
  }
  full.wait(0);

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
