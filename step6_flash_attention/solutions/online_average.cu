// Each lane runs an online softmax of its own, so the loop needs no shuffle. Joining the lanes is
// the same trick once more: each shrinks its sums to the warp's largest score, and then they add.
// A lane that had no key has sums of 0 and a factor of exp(-inf) = 0, so it needs no special case.

#include "base/reduce.cuh"

constexpr int kThreads = 128;
constexpr float kInfinity = __builtin_bit_cast(float, 0x7f800000);

extern "C" __global__ void online_average(const float* scores, const float* values, float* o,
                                          int queries, int keys) {
  const int query = (blockIdx.x * kThreads + threadIdx.x) / kWarpSize, lane = lane_index();
  if (query >= queries) return;

  float largest = -kInfinity, total = 0, weighted = 0;  // of this lane's keys so far
  for (int key = lane; key < keys; key += kWarpSize) {
    const float score = scores[query * keys + key], value = values[key];
    const float before = largest;
    largest = fmaxf(before, score);
    const float shrink = expf(before - largest), weight = expf(score - largest);
    total = total * shrink + weight;
    weighted = weighted * shrink + weight * value;
  }

  const float factor = expf(largest - warp_max(largest));
  total = warp_sum(total * factor);
  weighted = warp_sum(weighted * factor);
  if (lane == 0) o[query] = weighted / total;
}
