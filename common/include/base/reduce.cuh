// Combining one value from each lane of a warp, or from each thread of a block.

#pragma once

#include <base/basics.cuh>

// Every lane gets the total. Each round adds the value of the lane whose number differs in one bit.
__device__ inline float warp_sum(float value) {
  for (int bit = kWarpSize / 2; bit > 0; bit /= 2) value += __shfl_xor_sync(0xffffffff, value, bit);
  return value;
}

// The same rounds find the largest value.
__device__ inline float warp_max(float value) {
  for (int bit = kWarpSize / 2; bit > 0; bit /= 2) {
    value = fmaxf(value, __shfl_xor_sync(0xffffffff, value, bit));
  }
  return value;
}

// Fewer rounds combine each group of kLanes neighbours on its own. The whole warp must call this.
template <int kLanes, typename Combine>
__device__ inline float lanes_reduce(float value, Combine combine) {
  static_assert(kLanes <= kWarpSize && (kLanes & (kLanes - 1)) == 0, "1, 2, 4, 8, 16 or 32 lanes");
  for (int bit = kLanes / 2; bit > 0; bit /= 2) {
    value = combine(value, __shfl_xor_sync(0xffffffff, value, bit));
  }
  return value;
}

// A shuffle cannot leave its warp, so the warps of a block meet in shared memory. Each leaves its
// own result there, and then each combines them all. The whole block must call this.
//
// kTeam threads get one result: they are the block or, up to 32, any group of neighbours in it.
template <int kTeam, typename Combine>
__device__ inline float block_reduce(float value, Combine combine) {
  if constexpr (kTeam <= kWarpSize) {
    return lanes_reduce<kTeam>(value, combine);
  } else {
    constexpr int kWarps = kTeam / kWarpSize;
    __shared__ float of_warp[kWarps];
    value = lanes_reduce<kWarpSize>(value, combine);
    if (lane_index() == 0) of_warp[threadIdx.x / kWarpSize] = value;
    __syncthreads();
    value = of_warp[lane_index() % kWarps];
    __syncthreads();  // or a fast warp's next call could overwrite what a slow one has yet to read
    return lanes_reduce<kWarps>(value, combine);
  }
}

template <int kTeam>
__device__ inline float block_sum(float value) {
  return block_reduce<kTeam>(value, [](float a, float b) { return a + b; });
}

template <int kTeam>
__device__ inline float block_max(float value) {
  return block_reduce<kTeam>(value, [](float a, float b) { return fmaxf(a, b); });
}
