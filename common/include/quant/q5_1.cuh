// Q5_1: as Q4_1, with codes of five bits.

#pragma once

#include <quant/block_format.cuh>

struct Q5_1 : BlockFormat<Q5_1, 32> {  // 24 bytes
  __half d, m;
  FiveBitCodes codes;

  __device__ float weight(int i) const { return float(d) * codes[i] + float(m); }

  // The least value becomes 0, and the greatest 31.
  __device__ bool encode(const Values& x) {
    float low = x[0], high = x[0];
    for (float value : x) {
      low = value < low ? value : low;
      high = value > high ? value : high;
    }
    const float step = (high - low) / 31;
    d = step;
    m = low;
    codes.set(x, low, step, 0.5f);
    return isfinite(float(d)) && isfinite(float(m));
  }

  __device__ void spoil() { d = nanf(""); }
};
