// Look up the tokens (find the bug).
//
// A model starts by looking each token up in a table, which has a row of K numbers for every token
// that there is. Here the table is in Q4_0, and `x[m]` must be its row `tokens[m]`, as floats.
// Every row comes out with the right sum, and the model writes rubbish. There is one mistake.
//
// To check it: kernelsteps check embed_q4_0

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
    out[32 * b + 2 * j] = d * ((both & 15) - 8);
    out[32 * b + 2 * j + 1] = d * ((both >> 4) - 8);
  }
}
