// Pick the next token (fill in).
//
// A model has given each token a score, and a block must find the column of the largest in its row.
// No two are tied for it. Each thread has found the best of its own share, and `warp_best` is
// written for you. Leave the whole block's best in thread 0.
//
// To check it: kernelsteps check best_token

#include "base/basics.cuh"

constexpr int kThreads = 256;  // a block for each row
constexpr int kWarps = kThreads / kWarpSize;

struct Candidate {
  float score;
  int token;
};

// Every lane gets the best of the warp's 32. The whole warp must call this.
__device__ Candidate warp_best(Candidate own) {
  assert(__ballot_sync(0xffffffff, true) == 0xffffffff);  // all 32 lanes must be here
  for (int bit = kWarpSize / 2; bit > 0; bit /= 2) {
    const Candidate other = {__shfl_xor_sync(0xffffffff, own.score, bit),
                             __shfl_xor_sync(0xffffffff, own.token, bit)};
    if (other.score > own.score) own = other;
  }
  return own;
}

extern "C" __global__ void best_token(const float* scores, int* tokens, int cols) {
  const float* row = scores + static_cast<size_t>(blockIdx.x) * cols;
  Candidate best = {row[0], 0};
  for (int col = threadIdx.x; col < cols; col += kThreads) {
    if (row[col] > best.score) best = {row[col], col};
  }

  // TODO: about five lines.

  if (threadIdx.x == 0) tokens[blockIdx.x] = best.token;
}
