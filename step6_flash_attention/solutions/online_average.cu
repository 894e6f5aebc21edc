// Each lane runs an online softmax of its own, so the loop needs no shuffle. Joining the lanes is
// the same trick once more: each rescales its sums to the warp's largest score, and then they add.
// A lane that had no key has sums of 0 and a factor of exp(-inf) = 0, so it needs no special case.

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
    const float before = row_max;
    row_max = fmaxf(before, score);
    const float rescale_factor = expf(before - row_max), weight = expf(score - row_max);
    row_sum = row_sum * rescale_factor + weight;
    weighted = weighted * rescale_factor + weight * value;
  }

  const float factor = expf(row_max - warp_max(row_max));
  row_sum = warp_sum(row_sum * factor);
  weighted = warp_sum(weighted * factor);
  if (lane == 0) o[query] = weighted / row_sum;
}
