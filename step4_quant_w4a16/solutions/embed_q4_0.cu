// Byte j holds codes j and j + 16, and not 2j and 2j + 1. Read the other way, a block still has all
// its values, so its sum and its histogram look right. But only the first and last are in place.

#include <cuda_fp16.h>

#include "base/basics.cuh"

constexpr int kThreads = 64;  // a block of threads for each token

struct Q4_0 {
  __half d;
  uint8_t bytes[16];
};

extern "C" __global__ void embed_q4_0(const Q4_0* table, const int* tokens, float* x, int K) {
  const Q4_0* row = table + static_cast<size_t>(tokens[blockIdx.x]) * (K / 32);
  float* out = x + static_cast<size_t>(blockIdx.x) * K;

  for (int byte = threadIdx.x; byte < K / 2; byte += kThreads) {
    const int b = byte / 16, j = byte % 16;
    const float d = row[b].d;
    const int both = row[b].bytes[j];
    out[32 * b + j] = d * ((both & 15) - 8);
    out[32 * b + j + 16] = d * ((both >> 4) - 8);
  }
}
