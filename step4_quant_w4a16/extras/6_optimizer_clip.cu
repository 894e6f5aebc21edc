// Percentile clipping: a gradient may be no longer than one of the last hundred was.
//
// Nothing is sorted. Each thread takes one of the hundred norms and counts those that would come
// before it. The thread whose count is the percentile has the limit.

#include "optim/optimizer_findings.cuh"

constexpr int kThreads = 128, kHistory = 100;

// `parts` are from a preview of plain descent, whose direction is the gradient.
extern "C" __global__ void __launch_bounds__(kThreads)
    optimizer_clip(const Findings* parts, int count, float* history, int64_t step, int percentile,
                   float* clip) {
  __shared__ float squares[kHistory];
  const float newest = combined<kThreads>(parts, count).direction_squares;
  const int slot = threadIdx.x;
  if (slot < kHistory) {
    if (step == 1 || slot == step % kHistory) history[slot] = newest;
    squares[slot] = history[slot];
  }
  __syncthreads();
  if (slot >= kHistory) return;

  const float mine = squares[slot];
  int before = 0;
  for (int other = 0; other < kHistory; ++other) {
    before += squares[other] < mine || (squares[other] == mine && other < slot);
  }
  // A limit of 0, left by steps that had no gradient, would stop all learning.
  if (before == percentile) *clip = mine > 0.0f && newest > mine ? sqrtf(mine / newest) : 1.0f;
}
