// Many products in one launch, on Hopper: gemm_cluster's loop, with a table of tensor maps.
//
// The blocks are persistent, and the ring never drains between one product and the next. A block's
// tiles come in rising order, so it finds their products by walking along the table.

#include "gemm/hopper_tiles.cuh"
#include "gemm/outbox.cuh"

constexpr int kTileM = 128, kTileN = kIsFp8<Element> ? 128 : 256;
constexpr int kConsumerWarps = kTileM / 16, kThreads = (kConsumerWarps + 1) * kWarpSize;
using Tiles = Stage<kTileM, kTileN>;
constexpr int kStages = (226 * 1024 - kConsumerWarps * sizeof(OutputBoxes)) / sizeof(Tiles);

struct Shared {
  Tiles stages[kStages];
  OutputBoxes output[kConsumerWarps];
  Mbarrier full[kStages], empty[kStages];
};

struct __align__(128) Problem {
  TensorMap a, b, c;
  int first_tile, end_tile, down, K;  // its tiles are numbered down the columns, `down` to each
};

// Calls visit(problem, top, left) for each of this block's tiles.
template <typename Visit>
__device__ void for_each_tile(const Problem* problem, int tiles, Visit visit) {
  for (int index = blockIdx.x; index < tiles; index += gridDim.x) {
    while (index >= problem->end_tile) ++problem;
    const int tile = index - problem->first_tile;
    visit(*problem, tile % problem->down * kTileM, tile / problem->down * kTileN);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    grouped_wgmma(const Problem* problems, int tiles) {
  Shared& shared = dynamic_shared<Shared>();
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
    for_each_tile(problems, tiles, [&](const Problem& p, int top, int left) {
      refresh(p.a);
      refresh(p.b);
      for (int k0 = 0, K = p.K; k0 < K; k0 += kTileK, ring.advance()) {
        shared.empty[ring.slot].wait(ring.phase ^ 1);
        Mbarrier& full = shared.full[ring.slot];
        full.arrive_expecting(sizeof(Tiles));
        shared.stages[ring.slot].a.load(p.a, 0, top, k0, full);
        shared.stages[ring.slot].b.load(p.b, 0, left, k0, full);
      }
    });
  } else {
    // Consumers.
    Outbox outbox{shared.output[warp]};
    for_each_tile(problems, tiles, [&](const Problem& p, int top, int left) {
      if (lane == 0) refresh(p.c);
      Sum acc[kTileN / 8][4] = {};
      int previous = 0;
      for (int k0 = 0, K = p.K; k0 < K; k0 += kTileK, ring.advance()) {
        shared.full[ring.slot].wait(ring.phase);
        shared.stages[ring.slot].multiply(acc, warp / 4, k0 > 0);
        wgmma_wait<1>();
        if (k0 > 0 && lane == 0) shared.empty[previous].arrive();
        previous = ring.slot;
      }
      wgmma_finish(acc);
      if (lane == 0) shared.empty[previous].arrive();
      outbox.send(acc, p.c, 0, top + 16 * warp, left);
    });
    outbox.drain();
  }
}
