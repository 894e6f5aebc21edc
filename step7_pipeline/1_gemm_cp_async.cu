// A cp.async pipeline: the next tiles travel while the tensor cores work on this one.
//
// cp.async copies from global to shared memory without passing through registers, and the thread
// carries on. Shared memory becomes a ring of stages: one is multiplied while the rest are filled.
// The depth changes when tiles arrive, never the order of the sums, so it cannot change the result.

#include "gemm/tile_copy.cuh"
#include "gemm/warp_tile.cuh"
#include "ptx/cp_async.cuh"

#ifndef STAGES
#define STAGES 3
#endif

constexpr int kStages = STAGES;
constexpr int kTileM = 128, kTileN = 128;
constexpr int kWarpM = 64, kWarpN = 64;
constexpr int kWarpsAcross = kTileN / kWarpN;
constexpr int kThreads = kTileM / kWarpM * kWarpsAcross * kWarpSize;
static_assert(kTileM % kWarpM == 0 && kTileN % kWarpN == 0, "warps must cover the tile");
static_assert(kStages >= 2, "one stage is multiplied while another is filled");

struct Shared {
  SwizzledTile<kTileM> a[kStages];
  SwizzledTile<kTileN> b[kStages];
};

template <int kRows>
__device__ void start_copy(SwizzledTile<kRows>& tile, const Matrix<const Element>& matrix, int top,
                           int k0) {
  for_each_chunk<kRows, kThreads>(matrix, top, k0,
                                  [&](int row, int chunk, const uint4* source, bool inside) {
                                    cp_async(&tile.at(row, chunk), source, inside);
                                  });
}

extern "C" __global__ void __launch_bounds__(kThreads)
    gemm_cp_async(Matrix<const Element> A, Matrix<const Element> B, Matrix<Output> C,
                  Epilogue epilogue) {
  Shared& shared = dynamic_shared<Shared>();

  const int tile_row = blockIdx.y * kTileM, tile_col = blockIdx.x * kTileN;
  const int warp = threadIdx.x / kWarpSize;
  WarpTile<kWarpM, kWarpN> warp_tile(warp / kWarpsAcross * kWarpM, warp % kWarpsAcross * kWarpN);

  // One group for each step. Past the end of K it copies zeros, which keeps the counting simple.
  const auto request = [&](int step) {
    start_copy(shared.a[step % kStages], A, tile_row, step * kTileK);
    start_copy(shared.b[step % kStages], B, tile_col, step * kTileK);
    cp_async_commit();
  };

  for (int step = 0; step < kStages - 1; ++step) request(step);

  for (int step = 0; step < ceil_div(A.cols, kTileK); ++step) {
    cp_async_wait<kStages - 2>();  // my share of this step has arrived
    __syncthreads();               // so has everyone's, and everyone has left the last step's stage
    request(step + kStages - 1);   // which this one overwrites
    warp_tile.multiply(shared.a[step % kStages], shared.b[step % kStages]);
  }
  cp_async_wait<0>();  // no copy may outlive the block's shared memory

  warp_tile.store(C, tile_row, tile_col, epilogue);
}
