// Persistent blocks: one for each SM, taking tile after tile, with a pipeline that never drains.
//
// When a block ends with its tile, the tensor cores stand idle while its successor starts, sets up
// its barriers and waits for a first stage. Here the producer runs on into the next tile while the
// consumers write out the last one, so they come back to a full ring.

#include "gemm/epilogue.cuh"
#include "gemm/hopper_tiles.cuh"
#include "gemm/tile_order.cuh"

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
    gemm_persistent(const __grid_constant__ TensorMap A, const __grid_constant__ TensorMap B,
                    Matrix<Output> C, int K, Epilogue epilogue) {
  Shared& shared = dynamic_shared<Shared>();
  const TileOrder<kTileM, kTileN> order(C.batches, C.rows, C.cols);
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
    for (int index = blockIdx.x; lane == 0 && index < order.count; index += gridDim.x) {
      const auto [batch, tile_row, tile_col] = order[index];
      for (int k0 = 0; k0 < K; k0 += kTileK, ring.advance()) {
        shared.empty[ring.slot].wait(ring.phase ^ 1);  // emptied in the phase before, or never used
        Mbarrier& full = shared.full[ring.slot];
        full.arrive_expecting(sizeof(Tiles));
        shared.stages[ring.slot].a.load(A, batch, tile_row, k0, full);
        shared.stages[ring.slot].b.load(B, batch, tile_col, k0, full);
      }
    }
  } else {
    // Consumers.
    const auto release = [&](int slot) {
      if (lane == 0) shared.empty[slot].arrive();
    };
    Sum acc[kTileN / 8][4] = {};
    for (int index = blockIdx.x; index < order.count; index += gridDim.x) {
      const auto [batch, tile_row, tile_col] = order[index];
      int previous = 0;
      for (int k0 = 0; k0 < K; k0 += kTileK, ring.advance()) {
        shared.full[ring.slot].wait(ring.phase);
        shared.stages[ring.slot].multiply(acc, warp / 4, k0 > 0);
        wgmma_wait<1>();  // this step runs on, and the one before has finished with its stage
        if (k0 > 0) release(previous);
        previous = ring.slot;
      }
      wgmma_finish(acc);
      release(previous);

      // Epilogue.
      store_strip(acc, C, batch, tile_row + 16 * warp, tile_col, epilogue);
    }
  }
}
