// W4A8 for many tokens: TMA and wgmma see to the codes, which leaves the warps to the formula.
//
// A wgmma takes just one block, since its sums must then meet that block's scales. That costs three
// instructions for every 32 products, and those are the limit: the tensor cores mostly wait.

#include "ptx/dependent.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"
#include "quant/token_tile.cuh"

#ifndef TOKENS  // the library picks these to suit the shape
#define TOKENS 128
#define ROWS 128
#endif

// Two warpgroups take half of the tokens each. Their four warps divide the rows.
constexpr int kTokens = TOKENS, kRows = ROWS;
constexpr int kRowTiles = kRows / kWgmmaM, kTokenTiles = kTokens / 2 / kTileTokens;  // of a warp
constexpr int kConsumerWarps = 8, kThreads = 3 * kWarpgroupSize;
constexpr int kStages = 3, kDepth = 4;  // the latter counts tiles of weights along K in one stage
using Accumulators = float[kRowTiles][kTokenTiles][4];

struct __align__(128) Stage {
  PackedTile weights[kRows / kPackedRows][kDepth];
  TokenTile x[2 * kDepth][kTokens / kTileTokens];
};

struct Shared {
  Stage stages[kStages];
  Mbarrier full[kStages], empty[kStages];
};

// One warp's share of a stage: its tiles of weights start at `down`, and of tokens at `along`.
__device__ void multiply(Accumulators& acc, const Stage& stage, int down, int along) {
  const int lane = lane_index();
  LaneWeights weights[kRowTiles];
#pragma unroll
  for (int block = 0; block < 2 * kDepth; ++block) {
    uint32_t a[kRowTiles][4];
    for (int r = 0; r < kRowTiles; ++r) {
      const PackedTile& tile = stage.weights[down + r][block / 2];
      if (block % 2 == 0) weights[r] = {tile.codes[lane], tile.scales[lane / 4]};
      codes_as_bytes(a[r], weights[r], block % 2);
    }

    const TokenTile* tiles = &stage.x[block][along];
    const uint64_t b = wgmma_plain_descriptor(shared_address(tiles), sizeof(TokenTile));
    int sumi[kRowTiles][kTokenTiles][4];
    wgmma_begin();
    for (int r = 0; r < kRowTiles; ++r) wgmma_from_registers<int8_t, false>(sumi[r], a[r], b);
    wgmma_commit();

    LaneScales scales[kTokenTiles];
    for (int n = 0; n < kTokenTiles; ++n) scales[n] = tiles[n].own_scales();
    for (int r = 0; r < kRowTiles; ++r) wgmma_finish(sumi[r]);
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
      for (int n = 0; n < kTokenTiles; ++n) {
        add_block(acc[r][n], sumi[r][n], weights[r].scale(block % 2), scales[n]);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    w4a8_wgmma(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap W,
               const Output* bias, Output* y, int M, int N, int K) {
  Shared& shared = dynamic_shared<Shared>();
  const int warp = warp_index(), lane = lane_index(), steps = ceil_div(K, kDepth * kPackedK);
  const int top = blockIdx.x * kRows, first_token = blockIdx.y * kTokens;

  if (threadIdx.x == 0) {
    prefetch(x);
    prefetch(W);
    for (Mbarrier& barrier : shared.full) barrier.init(1);
    for (Mbarrier& barrier : shared.empty) barrier.init(kConsumerWarps);
    publish_mbarriers();
  }
  __syncthreads();
  let_next_kernel_start();
  wait_for_previous_kernel();

  RingPosition<kStages> ring;
  if (warp >= kConsumerWarps) {
    // Producer.
    give_up_registers<40>();
    if (threadIdx.x != kConsumerWarps * kWarpSize) return;
    for (int step = 0; step < steps; ++step, ring.advance()) {
      Stage& stage = shared.stages[ring.slot];
      Mbarrier& full = shared.full[ring.slot];
      shared.empty[ring.slot].wait(ring.phase ^ 1);
      full.arrive_expecting(sizeof(Stage));
      tma_load(stage.weights, W, top / kPackedRows, step * kDepth, 0, full);
      tma_load(stage.x, x, 2 * step * kDepth, first_token / kTileTokens, 0, full);
    }
  } else {
    // Consumers.
    claim_registers<232>();
    const int down = warp % 4 * kRowTiles, along = warp / 4 * kTokenTiles;
    Accumulators acc = {};
    for (int step = 0; step < steps; ++step, ring.advance()) {
      shared.full[ring.slot].wait(ring.phase);
      multiply(acc, shared.stages[ring.slot], down, along);
      __syncwarp();  // every lane has read its scales
      if (lane == 0) shared.empty[ring.slot].arrive();
    }

    // Epilogue. The accumulators are y transposed, so eight lanes write eight neighbours.
#pragma unroll
    for (int r = 0; r < 2 * kRowTiles; ++r) {
      const int row = top + down * kPackedRows + 8 * r + lane / 4;
      if (row >= N) break;
      const float start = bias ? float(bias[row]) : 0.0f;
#pragma unroll
      for (int i = 0; i < 2 * kTokenTiles; ++i) {
        const size_t token = first_token + (along + i / 2) * kTileTokens + lane % 4 * 2 + i % 2;
        if (token < M) y[token * N + row] = start + acc[r / 2][i / 2][r % 2 * 2 + i % 2];
      }
    }
  }
}
