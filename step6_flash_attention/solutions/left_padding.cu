// With 32 or more keys of padding, the whole first tile is hidden and `row_max` is still -inf. Then
// -inf less -inf is a NaN, which no later tile can scale away. Against a base of 0, such a tile's
// weights are 0, as they should be. A causal mask hides the last keys, so it rarely shows this.

#include "base/reduce.cuh"

constexpr int kThreads = 128;
constexpr float kInfinity = __builtin_bit_cast(float, 0x7f800000);

extern "C" __global__ void left_padding(const float* scores, const float* values,
                                        const int* padding, float* o, int texts, int keys) {
  const int text = (blockIdx.x * kThreads + threadIdx.x) / kWarpSize, lane = lane_index();
  if (text >= texts) return;

  float row_max = -kInfinity, row_sum = 0, weighted = 0;
  for (int first = 0; first < keys; first += kWarpSize) {
    const int key = first + lane;
    const bool visible = key >= padding[text] && key < keys;
    const float score = visible ? scores[text * keys + key] : -kInfinity;
    const float value = visible ? values[text * keys + key] : 0;

    const float before = row_max;
    row_max = fmaxf(before, warp_max(score));
    const float base = row_max == -kInfinity ? 0 : row_max;
    const float rescale_factor = expf(before - base), weight = expf(score - base);
    row_sum = row_sum * rescale_factor + weight;
    weighted = weighted * rescale_factor + weight * value;
  }

  row_sum = warp_sum(row_sum);
  weighted = warp_sum(weighted);
  if (lane == 0) o[text] = row_sum == 0 ? 0 : weighted / row_sum;
}
