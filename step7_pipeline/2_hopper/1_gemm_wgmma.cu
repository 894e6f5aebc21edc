// TMA with wgmma: Hopper's copy engine feeds Hopper's tensor cores, and threads only give orders.
//
// One thread asks for a whole tile, and the engine does the addresses, the edges and the swizzle.
// wgmma reads both operands from shared memory, so there is no ldmatrix either. The ring of stages
// is gemm_cp_async's, with an mbarrier for each stage to say when its bytes have landed.

#include "gemm/epilogue.cuh"
#include "gemm/hopper_tiles.cuh"

#ifndef STAGES
#define STAGES 4
#endif

constexpr int kStages = STAGES;
constexpr int kTileM = 128, kTileN = 256;
constexpr int kThreads = kTileM / kWgmmaM * kWarpgroupSize;
using Tiles = Stage<kTileM, kTileN>;

struct Shared {
  Tiles stages[kStages];
  Mbarrier full[kStages];
};

extern "C" __global__ void __launch_bounds__(kThreads)
    gemm_wgmma(const __grid_constant__ TensorMap A, const __grid_constant__ TensorMap B,
               Matrix<Output> C, int K, Epilogue epilogue) {
  Shared& shared = dynamic_shared<Shared>();
  const int batch = blockIdx.z, tile_row = blockIdx.y * kTileM, tile_col = blockIdx.x * kTileN;
  const int warp = warp_index(), steps = ceil_div(K, kTileK);

  if (threadIdx.x == 0) {
    for (Mbarrier& barrier : shared.full) barrier.init(1);
    publish_mbarriers();
  }
  __syncthreads();

  const auto request = [&](int step) {
    if (threadIdx.x != 0 || step >= steps) return;
    Tiles& tiles = shared.stages[step % kStages];
    Mbarrier& full = shared.full[step % kStages];
    full.arrive_expecting(sizeof(Tiles));
    tiles.a.load(A, batch, tile_row, step * kTileK, full);
    tiles.b.load(B, batch, tile_col, step * kTileK, full);
  };

  for (int step = 0; step < kStages; ++step) request(step);

  Sum acc[kTileN / 8][4] = {};  // each warp holds a strip of 16 rows
  for (int step = 0; step < steps; ++step) {
    shared.full[step % kStages].wait(step / kStages % 2);
    shared.stages[step % kStages].multiply(acc, warp / 4, step > 0);
    wgmma_finish(acc);
    __syncthreads();  // both warpgroups are done with this stage, so it can be filled again
    request(step + kStages);
  }

  store_strip(acc, C, batch, tile_row + 16 * warp, tile_col, epilogue);
}
