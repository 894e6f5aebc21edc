// With 32 or more keys of padding, the whole first tile is hidden and `largest` is still -inf. Then
// -inf less -inf is a NaN, which no later tile can shrink away. Against a base of 0, such a tile's
// weights are 0, as they should be. A causal mask hides the last keys, so it rarely shows this.

#include "base/reduce.cuh"

constexpr int kThreads = 128;
constexpr float kInfinity = __builtin_bit_cast(float, 0x7f800000);

extern "C" __global__ void left_padding(const float* scores, const float* values,
                                        const int* padding, float* o, int texts, int keys) {
  const int text = (blockIdx.x * kThreads + threadIdx.x) / kWarpSize, lane = lane_index();
  if (text >= texts) return;

  float largest = -kInfinity, total = 0, weighted = 0;
  for (int first = 0; first < keys; first += kWarpSize) {
    const int key = first + lane;
    const bool visible = key >= padding[text] && key < keys;
    const float score = visible ? scores[text * keys + key] : -kInfinity;
    const float value = visible ? values[text * keys + key] : 0;

    const float before = largest;
    largest = fmaxf(before, warp_max(score));
    const float base = largest == -kInfinity ? 0 : largest;
    const float shrink = expf(before - base), weight = expf(score - base);
    total = total * shrink + weight;
    weighted = weighted * shrink + weight * value;
  }

  total = warp_sum(total);
  weighted = warp_sum(weighted);
  if (lane == 0) o[text] = total == 0 ? 0 : weighted / total;
}
