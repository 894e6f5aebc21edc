// Warp specialization: one warp only loads, the others only multiply, and nobody waits for all.
//
// In gemm_wgmma the tensor cores run dry at every step, while the block gathers at a barrier. Here
// each stage has two mbarriers instead: the producer fills it and consumers wait for `full`; they
// use it and the producer waits for `empty`. A consumer starts a step before its last one is done.

#include "gemm/epilogue.cuh"
#include "gemm/hopper_tiles.cuh"

#ifndef STAGES
#define STAGES 4
#endif

constexpr int kStages = STAGES;
constexpr int kTileM = 128, kTileN = 256;
constexpr int kConsumerWarps = kTileM / 16;
constexpr int kThreads = (kConsumerWarps + 1) * kWarpSize;  // the last warp is the producer
using Tiles = Stage<kTileM, kTileN>;

struct Shared {
  Tiles stages[kStages];
  Mbarrier full[kStages], empty[kStages];
};

extern "C" __global__ void __launch_bounds__(kThreads)
    gemm_warp_specialized(const __grid_constant__ TensorMap A, const __grid_constant__ TensorMap B,
                          Matrix<Output> C, int K, Epilogue epilogue) {
  Shared& shared = dynamic_shared<Shared>();
  const int batch = blockIdx.z, tile_row = blockIdx.y * kTileM, tile_col = blockIdx.x * kTileN;
  const int warp = warp_index(), lane = lane_index();

  if (threadIdx.x == 0) {
    for (Mbarrier& barrier : shared.full) barrier.init(1);
    for (Mbarrier& barrier : shared.empty) barrier.init(kConsumerWarps);
    publish_mbarriers();
  }
  __syncthreads();

  RingPosition<kStages> ring;
  if (warp == kConsumerWarps) {
    // Producer.
    if (lane != 0) return;
    for (int k0 = 0; k0 < K; k0 += kTileK, ring.advance()) {
      shared.empty[ring.slot].wait(ring.phase ^ 1);  // emptied in the phase before, or never used
      Mbarrier& full = shared.full[ring.slot];
      full.arrive_expecting(sizeof(Tiles));
      shared.stages[ring.slot].a.load(A, batch, tile_row, k0, full);
      shared.stages[ring.slot].b.load(B, batch, tile_col, k0, full);
    }
  } else {
    // Consumers.
    Sum acc[kTileN / 8][4] = {};
    int previous = 0;
    for (int k0 = 0; k0 < K; k0 += kTileK, ring.advance()) {
      shared.full[ring.slot].wait(ring.phase);
      shared.stages[ring.slot].multiply(acc, warp / 4, k0 > 0);
      wgmma_wait<1>();  // this step runs on, and the one before has finished with its stage
      if (k0 > 0 && lane == 0) shared.empty[previous].arrive();
      previous = ring.slot;
    }
    wgmma_finish(acc);

    // Epilogue.
    store_strip(acc, C, batch, tile_row + 16 * warp, tile_col, epilogue);
  }
}
