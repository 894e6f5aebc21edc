// An online softmax in every lane (fill in).
//
// Compute `o = softmax(scores) @ values`, with a warp for each query, reading each score once.
// Unlike in `attention_flash`, each lane keeps a `row_max` of its own, and the lanes meet only
// after the loop. The scores may be in the thousands, of either sign.
//
// To check it: kernelsteps check online_average

#include "base/reduce.cuh"

constexpr int kThreads = 128;
constexpr float kInfinity = __builtin_bit_cast(float, 0x7f800000);

extern "C" __global__ void online_average(const float* scores, const float* values, float* o,
                                          int queries, int keys) {
  const int query = (blockIdx.x * kThreads + threadIdx.x) / kWarpSize, lane = lane_index();
  if (query >= queries) return;

  float row_max = -kInfinity, row_sum = 0, weighted = 0;  // of this lane's keys so far
  for (int key = lane; key < keys; key += kWarpSize) {
    const float score = scores[query * keys + key], value = values[key];
    // TODO: take this key in. About five lines.
  }

  // TODO: make row_sum and weighted those of the whole warp. About three lines.
  if (lane == 0) o[query] = weighted / row_sum;
}
