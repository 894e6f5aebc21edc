// Combining one value from each lane of a warp.

#pragma once

#include <basics.cuh>

// Every lane gets the total. Each round adds the value of the lane whose number differs in one bit.
__device__ inline float warp_sum(float value) {
  for (int bit = kWarpSize / 2; bit > 0; bit /= 2) value += __shfl_xor_sync(0xffffffff, value, bit);
  return value;
}
