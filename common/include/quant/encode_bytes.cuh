// Quantizing 32 values to codes of eight bits.

#pragma once

#include <quant/blocks.cuh>

#ifndef SUM_OF_CODES
#define SUM_OF_CODES false
#endif

// The largest size becomes 127. Gives the scale, which is not yet rounded to float16.
__device__ inline float encode_bytes(const float (&x)[kBlockSize], int8_t (&codes)[kBlockSize]) {
  float largest = 0;
  for (float value : x) largest = fmaxf(largest, fabsf(value));
  const float d = largest / 127, r = 1 / d;
  for (int i = 0; i < kBlockSize; ++i) codes[i] = isinf(r) ? 0 : int(roundf(x[i] * r));
  return d;
}

// In the order of a warp's shuffles, so that it rounds as llama.cpp's sum does.
__device__ inline float sum_by_halves(const float (&x)[kBlockSize]) {
  float sums[kBlockSize];
  for (int i = 0; i < kBlockSize; ++i) sums[i] = x[i];
#pragma unroll
  for (int half = kBlockSize / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) sums[i] += sums[i + half];
  }
  return sums[0];
}

__device__ inline void encode(const float (&x)[kBlockSize], Q8_0& block) {
  block.d = encode_bytes(x, block.codes);
}

__device__ inline void encode(const float (&x)[kBlockSize], Q8_1& block) {
  const float d = encode_bytes(x, block.codes);
  block.d = d;
  block.s = SUM_OF_CODES ? d * block.sum_of_codes() : sum_by_halves(x);
}
