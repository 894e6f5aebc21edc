// The rate and the latency of wgmma (SM90a), on tiles that stay in shared memory.
//
// In a step, each of WARPGROUPS starts a group of GROUP products that are WIDTH wide. Then it waits
// for all groups but the newest PENDING.

#include <base/cycles.cuh>
#include <ptx/tma.cuh>
#include <ptx/wgmma.cuh>

constexpr int kThreads = WARPGROUPS * kWarpgroupSize, kUnroll = 4;
constexpr int kStepFlops = WARPGROUPS * GROUP * 2 * kWgmmaM * WIDTH * 16;  // of a block
constexpr int kRowChunks = 8, kRows = WARPGROUPS * kWgmmaM + WIDTH;        // A's rows, and then B's
static_assert(GROUP <= kRowChunks / 2, "each product takes two chunks of a row");

struct Tiles {
  uint4 chunks[kRows * kRowChunks];
};

extern "C" __global__ void __launch_bounds__(kThreads)
    probe_wgmma(float* cycles, int passes, int steps, const Tiles* halves, float* sums) {
  uint4* chunks = dynamic_shared<Tiles>().chunks;
  for (int i = threadIdx.x; i < kRows * kRowChunks; i += kThreads) chunks[i] = halves->chunks[i];
  fence_for_tma();
  __syncthreads();

  const auto rows_from = [&](int row) {
    return wgmma_descriptor(shared_address(chunks + row * kRowChunks), 0);
  };
  const uint64_t a = rows_from(warp_index() / 4 * kWgmmaM), b = rows_from(WARPGROUPS * kWgmmaM);
  float acc[WIDTH / 8][4] = {};
  const float each = cycles_per_step<kUnroll>(passes, steps, [&] {
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < GROUP; ++i) wgmma<__half, true, true>(acc, a + 2 * i, b + 2 * i, true);
    wgmma_commit();
    wgmma_wait<PENDING>();
  });
  wgmma_finish(acc);

  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < WIDTH / 2; ++i) sum += acc[i / 4][i % 4];
  sums[blockIdx.x * kThreads + threadIdx.x] = sum;
  if (threadIdx.x == 0) cycles[blockIdx.x] = each;
}
