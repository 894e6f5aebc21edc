// Softmax of long rows: a cluster per row, and the row in the registers of all its blocks.
//
// A row that is too long for one block's registers has to be read again. Several blocks can hold
// it. Each finds the largest value and the sum of its own part, and the online softmax joins those.

#ifndef TEAM  // the library picks these to suit the length of the rows
#define TEAM 2048
#define CLUSTER 4
#endif

#include "base/reduce.cuh"
#include "ptx/cluster.cuh"
#include "rows/row.cuh"

constexpr float kLowest = -3.402823466e38f;  // finite, because -inf less -inf would be a NaN

struct Part {
  float largest, sum;  // the sum is of exp(value - largest)
};

extern "C" __global__ void __launch_bounds__(kThreads, kBlocks) __cluster_dims__(kCluster)
    softmax_cluster(const Element* x, Element* y, int64_t rows, int64_t cols, int64_t pitch) {
  __shared__ Part own;
  Row row(x, y, rows, cols, pitch);

  float largest = kLowest, sum = 0.0f;
  row.read([&](float value) { largest = fmaxf(largest, value); });
  largest = block_max<kThreads>(largest);
  row.read([&](float value) { sum += __expf(value - largest); });
  sum = block_sum<kThreads>(sum);
  if (threadIdx.x == 0) own = {largest, sum};
  cluster_sync_memory();

  // In every warp, lane i fetches the part of block i.
  const Part part = lane_index() < kCluster ? in_block(own, lane_index()) : Part{kLowest, 0.0f};
  largest = warp_max(part.largest);
  sum = warp_sum(part.sum * __expf(part.largest - largest));

  const float scale = sum == 0.0f ? 0.0f : 1.0f / sum;  // a row of nothing but -inf gives zeros
  row.write([&](float value) { return __expf(value - largest) * scale; });
  cluster_sync();  // a block may not leave while another has yet to read its part
}
