// TMA does the rest: it carries the results out, and serves a cluster of two blocks with one load.
//
// Consumers leave their results in shared memory and go back to work while TMA stores them. Two
// blocks, one above the other in C, need the same tile of B, so each fetches half of it for both.
// The library runs this rung too, so it also takes its tile size from the shape, and sets up
// while the kernel before it finishes.

#include "gemm/hopper_tiles.cuh"
#include "gemm/outbox.cuh"
#include "gemm/tuned_order.cuh"
#include "ptx/cluster.cuh"

#ifndef TILE_M  // the library picks these to suit the shape
#define TILE_M 128
#define TILE_N 256
#define CLUSTER 2
#endif

constexpr int kTileM = TILE_M, kTileN = TILE_N, kCluster = CLUSTER;
constexpr int kConsumerWarps = kTileM / 16;
// One more warp is the producer. Only four warps together can give their registers to the others,
// which large tiles need for fp8, or for an epilogue that does more than scale.
constexpr bool kOnlyScales = kSameType<Epilogue, Blend> || kSameType<Epilogue, Scales>;
constexpr bool kNeedsMoreRegisters = kIsFp8<Element> || !kOnlyScales;
constexpr bool kReallocateRegisters = kNeedsMoreRegisters && kTileM == 128 && kTileN > 128;
constexpr int kThreads = (kConsumerWarps + (kReallocateRegisters ? 4 : 1)) * kWarpSize;
using Tiles = Stage<kTileM, kTileN>;

#ifndef STAGES  // as many as fit a block's 227 KB, less the outputs and 1 KB for the barriers
#define STAGES (226 * 1024 - kConsumerWarps * sizeof(OutputBoxes)) / sizeof(Tiles)
#endif
constexpr int kStages = STAGES;

struct Shared {
  Tiles stages[kStages];
  OutputBoxes output[kConsumerWarps];
  Mbarrier full[kStages], empty[kStages];
};

extern "C" __global__ void __launch_bounds__(kThreads) __cluster_dims__(kCluster)
    gemm_cluster(const __grid_constant__ TensorMap A, const __grid_constant__ TensorMap B,
                 const __grid_constant__ TensorMap C_map, Matrix<Output> C, int K,
                 Epilogue epilogue) {
  Shared& shared = dynamic_shared<Shared>();
  const TunedOrder<kCluster * kTileM, kTileN> order(C.batches, C.rows, C.cols);
  const int warp = warp_index(), lane = lane_index();
  const int cluster = blockIdx.x / kCluster, clusters = gridDim.x / kCluster;
  const int rank = blockIdx.x % kCluster;

  if (threadIdx.x == 0) {
    prefetch(A);
    prefetch(B);
    prefetch(C_map);
    for (Mbarrier& barrier : shared.full) barrier.init(1);
    for (Mbarrier& barrier : shared.empty) barrier.init(kCluster * kConsumerWarps);
    publish_mbarriers();
  }
  __syncthreads();
  cluster_sync();  // the other block's barriers are ready too
  let_next_kernel_start();
  wait_for_previous_kernel();

  RingPosition<kStages> ring;
  if (warp >= kConsumerWarps) {
    // Producer.
    if constexpr (kReallocateRegisters) give_up_registers<40>();
    const bool leads = warp == kConsumerWarps && lane == 0;
    for (int index = cluster; leads && index < order.count; index += clusters) {
      const auto [batch, tile_row, tile_col] = order[index];
      for (int k0 = 0; k0 < K; k0 += kTileK, ring.advance()) {
        shared.empty[ring.slot].wait(ring.phase ^ 1);  // emptied in the phase before, or never used
        Mbarrier& full = shared.full[ring.slot];
        full.arrive_expecting(sizeof(Tiles));
        const int k = shuffled<kTileK>(k0, K, index);  // k0, unless autotuning says otherwise
        shared.stages[ring.slot].a.load(A, batch, tile_row + rank * kTileM, k, full);
        shared.stages[ring.slot].b.load<kCluster>(B, batch, tile_col, k, full, rank);
      }
    }
  } else {
    // Consumers.
    if constexpr (kReallocateRegisters) claim_registers<232>();
    const auto release = [&](int slot) {
      if (lane < kCluster) shared.empty[slot].arrive_in_block(lane);
    };
    Outbox outbox{shared.output[warp]};
    for (int index = cluster; index < order.count; index += clusters) {
      const auto [batch, tile_row, tile_col] = order[index];
      Sum acc[kTileN / 8][4] = {};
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
      const int top = tile_row + rank * kTileM + 16 * warp;
      outbox.send(epilogue.apply(acc, C, batch, top, tile_col), C_map, batch, top, tile_col);
    }
    outbox.drain();
  }
  cluster_sync();  // a block may not leave while the other can still arrive at its barriers
}
