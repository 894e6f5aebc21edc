// Q5_0: as Q4_0, with codes of five bits.

#pragma once

#include <quant/block_format.cuh>

struct Q5_0 : BlockFormat<Q5_0, 32> {  // 22 bytes
  __half d;
  FiveBitCodes codes;

  __device__ float weight(int i) const { return float(d) * (codes[i] - 16); }

  // The first of the values that lie furthest from zero becomes -16, whatever its sign.
  __device__ bool encode(const Values& x) {
    float extreme = x[0];
    for (float value : x) extreme = fabsf(value) > fabsf(extreme) ? value : extreme;
    const float step = extreme / -16;
    d = step;
    codes.set(x, 0, step, 16.5f);
    return isfinite(float(d));
  }

  __device__ void spoil() { d = nanf(""); }
};
