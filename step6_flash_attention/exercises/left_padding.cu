// The short texts of a batch (find the bug).
//
// To make a batch, short texts are padded at the front, and attention must hide the first
// `padding[text]` keys. Here a warp takes one query of each text. One that is all padding must give
// 0. The kernel worked until a very short text met a very long one.
//
// To check it: kernelsteps check left_padding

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
    const float rescale_factor = expf(before - row_max), weight = expf(score - row_max);
    row_sum = row_sum * rescale_factor + weight;
    weighted = weighted * rescale_factor + weight * value;
  }

  row_sum = warp_sum(row_sum);
  weighted = warp_sum(weighted);
  if (lane == 0) o[text] = row_sum == 0 ? 0 : weighted / row_sum;
}
