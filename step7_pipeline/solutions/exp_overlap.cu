// The exponentials lag a step behind the products. A running wgmma owns its sums, so that takes a
// second set of registers: the finished scores move there, the next product starts, and only then
// are they weighed. The first product and the last weighing have nothing to overlap with.

#include "base/swizzle.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

constexpr int kMostKeys = 256, kKeys = 32;  // in all, and in a step
using Scores = float[kKeys / 8][4];

extern "C" __global__ void exp_overlap(const __grid_constant__ TensorMap Q,
                                       const __grid_constant__ TensorMap K, float* totals,
                                       int queries, int keys) {
  __shared__ SwizzledTile<kWgmmaM> q;
  __shared__ SwizzledTile<kMostKeys> k;
  __shared__ Mbarrier full;
  if (threadIdx.x == 0) {
    full.init(1);
    publish_mbarriers();
    full.arrive_expecting(sizeof(q) + sizeof(k));
    tma_load(&q, Q, 0, blockIdx.x * kWgmmaM, 0, full);
    tma_load(&k, K, 0, 0, 0, full);
  }
  __syncthreads();
  full.wait(0);

  const int lane = lane_index(), steps = ceil_div(keys, kKeys);
  float total[2] = {};  // of this lane's upper and lower row

  const auto start = [&](Scores& scores, int step) {  // one group of wgmmas
    const uint64_t a = wgmma_descriptor(shared_address(&q), 0);
    const uint64_t b = wgmma_descriptor(shared_address(k.chunks[step * kKeys]), 0);
    wgmma_begin();
    for (int s = 0; s < 4; ++s) wgmma<__half, true, true>(scores, a + 2 * s, b + 2 * s, s > 0);
    wgmma_commit();
  };
  const auto weigh = [&](const Scores& scores, int step) {
    for (int i = 0; i < kKeys / 2; ++i) {
      const float weight = exp2f(scores[i / 4][i % 4]);
      if (step * kKeys + i / 4 * 8 + lane % 4 * 2 + i % 2 < keys) total[i / 2 % 2] += weight;
    }
  };

  Scores scores = {}, before;
  start(scores, 0);
  wgmma_finish(scores);
  for (int step = 1; step < steps; ++step) {
    memcpy(before, scores, sizeof(Scores));
    start(scores, step);
    weigh(before, step - 1);
    wgmma_finish(scores);
  }
  weigh(scores, steps - 1);

  for (int h = 0; h < 2; ++h) {
    for (int bit = 1; bit < 4; bit *= 2) total[h] += __shfl_xor_sync(0xffffffff, total[h], bit);
    const int query = blockIdx.x * kWgmmaM + 16 * warp_index() + lane / 4 + 8 * h;
    if (lane % 4 == 0 && query < queries) totals[query] = total[h];
  }
}
