// Who says that a stage is free? (find the bug).
//
// A producer warp brings boxes of `x`, and two consumer warps add up its rows. It is always right
// for up to 64 columns, and nearly always for more. There is one mistake, and it shows in two
// places. Mend it without making the whole block meet.
//
// To check it: kernelsteps check stage_release

#include "base/swizzle.cuh"
#include "ptx/tma.cuh"

constexpr int kRows = 64;  // of a box and of a block, one for each consumer
constexpr int kCols = 32;  // a box's row is 32 floats
constexpr int kStages = 2, kConsumerWarps = kRows / kWarpSize;
constexpr int kThreads = (kConsumerWarps + 1) * kWarpSize;  // the last warp is the producer

extern "C" __global__ void stage_release(const __grid_constant__ TensorMap x, float* sums, int rows,
                                         int cols) {
  __shared__ SwizzledTile<kRows> boxes[kStages];
  __shared__ Mbarrier full[kStages], empty[kStages];
  const int top = blockIdx.x * kRows;
  if (threadIdx.x == 0) {
    for (Mbarrier& barrier : full) barrier.init(1);
    for (Mbarrier& barrier : empty) barrier.init(1);
    publish_mbarriers();
  }
  __syncthreads();

  RingPosition<kStages> ring;
  if (warp_index() == kConsumerWarps) {
    if (lane_index() != 0) return;
    for (int left = 0; left < cols; left += kCols, ring.advance()) {
      empty[ring.slot].wait(ring.phase ^ 1);
      full[ring.slot].arrive_expecting(sizeof(boxes[0]));
      tma_load(&boxes[ring.slot], x, 0, top, left, full[ring.slot]);
    }
  } else {
    float sum = 0;
    for (int left = 0; left < cols; left += kCols, ring.advance()) {
      full[ring.slot].wait(ring.phase);
      for (int chunk = 0; chunk < kRowChunks; ++chunk) {
        const float4 four = reinterpret_cast<float4&>(boxes[ring.slot].at(threadIdx.x, chunk));
        sum += four.x + four.y + four.z + four.w;
      }
      if (threadIdx.x == 0) empty[ring.slot].arrive();
    }
    if (top + threadIdx.x < rows) sums[top + threadIdx.x] = sum;
  }
}
