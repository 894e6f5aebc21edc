// A wait counts groups, and not steps. When the requests past the end made no group, the last real
// one stayed the newest, and wait<1> never covered it. Skipping the copies is fine, as long as the
// commit stays: an empty group costs nothing, and keeps the count.

#include "ptx/cp_async.cuh"

constexpr int kThreads = 64;  // one for each column
constexpr int kTileK = 4, kStages = 3;

extern "C" __global__ void ring_tail(const float* x, const float* W, float* y, int K, int N) {
  __shared__ float xs[kStages][kTileK], ws[kStages][kTileK][kThreads];
  const int thread = threadIdx.x, col = blockIdx.x * kThreads + thread;
  const int steps = ceil_div(K, kTileK);

  const auto request = [&](int step) {
    const int stage = step % kStages, k0 = step * kTileK;
    if (step < steps) {
      if (thread < kTileK) cp_async(&xs[stage][thread], x + k0 + thread, k0 + thread < K);
      for (int k = 0; k < kTileK; ++k) {
        cp_async(&ws[stage][k][thread], W + (k0 + k) * N + col, k0 + k < K && col < N);
      }
    }
    cp_async_commit();
  };

  float sum = 0;
  for (int step = 0; step < kStages - 1; ++step) request(step);
  for (int step = 0; step < steps; ++step) {
    cp_async_wait<kStages - 2>();
    __syncthreads();
    request(step + kStages - 1);
    for (int k = 0; k < kTileK; ++k) sum += xs[step % kStages][k] * ws[step % kStages][k][thread];
  }
  cp_async_wait<0>();
  if (col < N) y[col] = sum;
}
