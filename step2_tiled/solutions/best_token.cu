// Shuffles, shared memory, and shuffles again. There are fewer warps than lanes, so in the second
// stage several lanes take the same warp's candidate. That does no harm to a maximum, though it
// would to a sum.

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

  __shared__ Candidate of_warp[kWarps];
  best = warp_best(best);
  if (lane_index() == 0) of_warp[threadIdx.x / kWarpSize] = best;
  __syncthreads();
  best = warp_best(of_warp[lane_index() % kWarps]);

  if (threadIdx.x == 0) tokens[blockIdx.x] = best.token;
}
