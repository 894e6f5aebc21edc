// Stream-K: when the tiles do not fill the last wave, the blocks share those tiles' steps.
//
// gemm_cluster gives a block whole tiles, so 133 tiles on 132 SMs take as long as 264 do. Here a
// block takes pieces, which are runs of steps along K. The main loop is the same. Only the epilogue
// is new: a piece either hands its accumulators on, or gathers the others' and finishes the tile.

#include "gemm/hopper_tiles.cuh"
#include "gemm/outbox.cuh"
#include "gemm/stream_k.cuh"
#include "gemm/tile_order.cuh"
#include "ptx/cluster.cuh"

constexpr int kTileM = 128, kTileN = 256, kCluster = 2;
constexpr int kConsumerWarps = kTileM / 16;
constexpr int kThreads = kConsumerWarps * kWarpSize + kWarpgroupSize;
using Tiles = Stage<kTileM, kTileN>;

#ifndef STAGES
#define STAGES 4
#endif
constexpr int kStages = STAGES;

struct Shared {
  Tiles stages[kStages];
  OutputBoxes output[kConsumerWarps];
  Mbarrier full[kStages], empty[kStages];
};

extern "C" __global__ void __launch_bounds__(kThreads, 1) __cluster_dims__(kCluster)
    gemm_stream_k(const __grid_constant__ TensorMap A, const __grid_constant__ TensorMap B,
                  const __grid_constant__ TensorMap C_map, Matrix<Output> C, StreamK stream,
                  Epilogue epilogue) {
  Shared& shared = dynamic_shared<Shared>();
  const TileOrder<kCluster * kTileM, kTileN> order(C.batches, C.rows, C.cols);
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
    give_up_registers<40>();
    stream.for_each_piece(cluster, clusters, [&](Piece piece) {
      if (warp > kConsumerWarps || lane > 0) return;
      const auto [batch, tile_row, tile_col] = order[piece.tile];
      for (int step = piece.begin; step < piece.end; ++step, ring.advance()) {
        shared.empty[ring.slot].wait(ring.phase ^ 1);
        Mbarrier& full = shared.full[ring.slot];
        full.arrive_expecting(sizeof(Tiles));
        const int k = step * kTileK;
        shared.stages[ring.slot].a.load(A, batch, tile_row + rank * kTileM, k, full);
        shared.stages[ring.slot].b.load<kCluster>(B, batch, tile_col, k, full, rank);
      }
    });
  } else {
    // Consumers.
    claim_registers<232>();
    const auto release = [&](int slot) {
      if (lane < kCluster) shared.empty[slot].arrive_in_block(lane);
    };
    const auto strip_in = [&](int worker) {
      return (worker * kCluster + rank) * kConsumerWarps + warp;
    };
    Outbox outbox{shared.output[warp]};
    stream.for_each_piece(cluster, clusters, [&](Piece piece) {
      Sum acc[kTileN / 8][4] = {};
      int previous = 0;
      for (int step = piece.begin; step < piece.end; ++step, ring.advance()) {
        shared.full[ring.slot].wait(ring.phase);
        shared.stages[ring.slot].multiply(acc, warp / 4, step > piece.begin);
        wgmma_wait<1>();
        if (step > piece.begin) release(previous);
        previous = ring.slot;
      }
      wgmma_finish(acc);
      release(previous);

      // Epilogue. A block waits only for lower ones, which started before it, so none can hang.
      if (piece.end < stream.steps) return stream.hand_over(acc, strip_in(cluster));
      if (piece.begin > 0) {
        for (int worker = cluster - 1; stream.has_piece(worker, piece.tile); --worker) {
          stream.take_over(acc, strip_in(worker));
        }
      }
      const auto [batch, tile_row, tile_col] = order[piece.tile];
      const int top = tile_row + rank * kTileM + 16 * warp;
      outbox.send(epilogue.apply(acc, C, batch, top, tile_col), C_map, batch, top, tile_col);
    });
    outbox.drain();
  }
  __syncwarp();
  cluster_sync();  // a block may not leave while the other can still arrive at its barriers
}
