// One block's tile of a product, for any type and any card. The kernel says how tiles are fetched.
//
// This is gemm_cp_async's loop with every size a macro. Convolution, grouped products and the
// tunable GEMM differ only in where their tiles come from, and where their results go.

#pragma once

#include <base/vector.cuh>
#include <gemm/block_wgmma.cuh>
#include <gemm/tile_copy.cuh>
#include <gemm/warp_tile.cuh>
#include <ptx/cp_async.cuh>

// Where another header also has a kThreads, this one is block_product::kThreads.
inline namespace block_product {

#ifndef TILE_M  // the library picks these to suit the shape
#define TILE_M 64
#define TILE_N 64
#define WARP_M 32
#define WARP_N 32
#define DEPTH 1  // tiles along K in one stage
#endif
#ifndef TENSOR_CORES
#define TENSOR_CORES true
#endif
#ifndef WARPGROUPS  // whether the tensor cores are to run wgmma
#define WARPGROUPS false
#endif
#ifndef ASYNC_COPIES
#define ASYNC_COPIES (__CUDA_ARCH__ >= 800)
#endif
#ifndef STAGES
#define STAGES (WARPGROUPS ? 4 : ASYNC_COPIES ? 3 : 2)
#endif

constexpr int kTileM = TILE_M, kTileN = TILE_N, kWarpM = WARP_M, kWarpN = WARP_N;
constexpr int kDepth = DEPTH, kStages = STAGES;
constexpr int kWarpsAcross = kTileN / kWarpN;
constexpr int kThreads = kTileM / kWarpM * kWarpsAcross * kWarpSize;

using Chunk = Vector<Element, kChunkElements>;
using TileA = SwizzledTile<kTileM>;
using TileB = SwizzledTile<kTileN>;

struct Shared {
  TileA a[kStages][kDepth];
  TileB b[kStages][kDepth];
};

// For types that mma lacks. Each lane computes the very elements that mma would have left with it.
struct PlainWarpTile : WarpTile<kWarpM, kWarpN> {
  using WarpTile::WarpTile;

  __device__ void multiply(TileA& a_tile, TileB& b_tile) {
    const int own_row = row + lane_index() / 4, own_col = col + lane_index() % 4 * 2;
#pragma unroll 1
    for (int chunk = 0; chunk < kRowChunks; ++chunk) {
      Chunk a[kWarpM / 8];
      for (int m = 0; m < kWarpM / 8; ++m) a[m] = (Chunk&)a_tile.at(own_row + 8 * m, chunk);
#pragma unroll
      for (int n = 0; n < kWarpN / 4; ++n) {
        const Chunk b = (Chunk&)b_tile.at(own_col + n / 2 * 8 + n % 2, chunk);
#pragma unroll
        for (int m = 0; m < kWarpM / 8; ++m) {
          Sum& sum = acc[m / 2][n / 2][m % 2 * 2 + n % 2];
          for (int k = 0; k < kChunkElements; ++k) sum += Sum(a[m][k]) * Sum(b[k]);
        }
      }
    }
  }
};
using MmaTile = Either<WARPGROUPS, WgmmaTile<kTileN>, WarpTile<kWarpM, kWarpN>>;
using Warp = Either<TENSOR_CORES, MmaTile, PlainWarpTile>;

// Brings 16 bytes to a tile, or zeros unless `inside`.
__device__ inline void fetch_chunk(uint4& place, const void* source, bool inside) {
  if constexpr (ASYNC_COPIES) {
    cp_async(&place, static_cast<const uint4*>(source), inside);
  } else {
    place = inside ? *static_cast<const uint4*>(source) : uint4{};
  }
}

// Calls visit(a, b, k0) for the tiles of one step's stage.
template <typename Visit>
__device__ inline void for_each_tile(int step, int K, Visit visit) {
  Shared& shared = dynamic_shared<Shared>();
  for (int t = 0; t < kDepth && (step * kDepth + t) * kTileK < K; ++t) {
    visit(shared.a[step % kStages][t], shared.b[step % kStages][t], (step * kDepth + t) * kTileK);
  }
}

// Gives this warp's accumulators. fetch(a, b, k0) fills, or starts to fill, the tiles for K from k0
// on, and is called for each k0 in turn.
template <typename Fetch>
__device__ inline Warp multiply_block(int K, Fetch fetch) {
  const int warp = threadIdx.x / kWarpSize, steps = ceil_div(K, kDepth * kTileK);
  Warp own(warp / kWarpsAcross * kWarpM, warp % kWarpsAcross * kWarpN);

  const auto request = [&](int step) {
    for_each_tile(step, K, fetch);
    if constexpr (ASYNC_COPIES) cp_async_commit();
  };

  for (int step = 0; step < kStages - 1; ++step) request(step);
  for (int step = 0; step < steps; ++step) {
    if (kStages == 1) {  // nothing is fetched ahead
      __syncthreads();
      request(step);
    }
    if constexpr (ASYNC_COPIES) cp_async_wait<(kStages > 1 ? kStages - 2 : 0)>();
    if constexpr (WARPGROUPS) fence_for_tma();  // wgmma reads shared memory as TMA does
    __syncthreads();
    if (kStages > 1 && !WARPGROUPS) request(step + kStages - 1);
    for_each_tile(step, K, [&](TileA& a, TileB& b, int) { own.multiply(a, b); });
#if WARPGROUPS  // the product has only started, so the lanes are free to fetch
    request(step + kStages - 1);
    wgmma_finish(own.acc[0]);
#endif
  }
  return own;
}

// Calls visit(row, col, sum) for each sum that this lane holds, with its place in the block's tile.
template <typename Visit>
__device__ inline void for_each_sum(Warp& own, Visit visit) {
#pragma unroll
  for (int m = 0; m < kWarpM / 16; ++m) {
    for_each_pair(own.acc[m], [&](int row, int col, Sum x, Sum y) {
      visit(own.row + 16 * m + row, own.col + col, x);
      visit(own.row + 16 * m + row, own.col + col + 1, y);
    });
  }
}

}  // namespace block_product
