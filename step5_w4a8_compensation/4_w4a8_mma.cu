// int8 tensor cores: one mma is the sumi of a whole block, for 16 rows and 8 tokens.
//
// The frame is w4a16_mma's, and so are the weights' tiles. A mask takes the place of the decoding.
// But each sumi has to leave the tensor cores at once, to meet its own scales and compensation.

#include "ptx/dependent.cuh"
#include "ptx/mma.cuh"
#include "quant/partial_sums.cuh"
#include "quant/token_tile.cuh"

#ifndef TOKENS  // the library picks these to suit the shape
#define TOKENS 8
#define ROWS 32
#define WARPS 8
#define BLOCKS 2  // that share an SM
#endif

constexpr int kTokens = TOKENS, kRows = ROWS, kWarps = WARPS;
constexpr int kRowTiles = kRows / kPackedRows, kTokenTiles = kTokens / kTileTokens;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kPrefetched = 1280 / kRows / BLOCKS;  // steps: what arrives while x is being packed

extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS)
    w4a8_mma(const TokenTile* x, const PackedTile* W, const Output* bias, Output* y, int M, int N,
             int K) {
  const int lane = lane_index(), steps = ceil_div(K, kPackedK);
  const int top = blockIdx.x * kRows, first_token = blockIdx.y * kTokens;
  const size_t across = gridDim.y * kTokenTiles;

  let_next_kernel_start();
  if (threadIdx.x < kRowTiles) {
    prefetch_to_l2(row_of_tiles(W, top + threadIdx.x * kPackedRows, N, K), min(steps, kPrefetched));
  }
  wait_for_previous_kernel();

  float acc[kRowTiles][kTokenTiles][4] = {};
#pragma unroll 1
  for (int step = warp_index(); step < steps; step += kWarps) {
    LaneWeights weights[kRowTiles];
    for (int r = 0; r < kRowTiles; ++r) {
      const PackedTile& tile = row_of_tiles(W, top + r * kPackedRows, N, K)[step];
      weights[r] = {__ldcs(&tile.codes[lane]), __ldcs(&tile.scales[lane / 4])};
    }
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      const TokenTile* tiles = x + (2 * step + block) * across + blockIdx.y * kTokenTiles;
      for (int r = 0; r < kRowTiles; ++r) {
        uint32_t a[4];
        codes_as_bytes(a, weights[r], block);
        for (int n = 0; n < kTokenTiles; ++n) {
          int sumi[4] = {};
          mma<int8_t>(sumi, a, tiles[n].codes[0][lane], tiles[n].codes[1][lane]);
          add_block(acc[r][n], sumi, weights[r].scale(block), tiles[n].own_scales());
        }
      }
    }
  }

  add_partial_sums<kWarps>(acc, first_token, top, M, N, [&](size_t token, int row, float sum) {
    y[token * N + row] = sum + (bias ? float(bias[row]) : 0.0f);
  });
}
