// int8 with int32 sums: twice the elements in the same bytes, and an exact result.
//
// Tiles, swizzle and ldmatrix all count bytes, so none of them changes. A row of 128 bytes now
// holds 128 values of K, and each mma takes 32 of them. WarpTile is the last rung's inner loop.

#ifndef ELEMENT
#define ELEMENT int8_t
#endif

#include "gemm/tile_copy.cuh"
#include "gemm/warp_tile.cuh"

constexpr int kTileM = 128, kTileN = 128;
constexpr int kWarpM = 64, kWarpN = 64;
constexpr int kWarpsAcross = kTileN / kWarpN;
constexpr int kThreads = kTileM / kWarpM * kWarpsAcross * kWarpSize;
static_assert(kTileM % kWarpM == 0 && kTileN % kWarpN == 0, "warps must cover the tile");

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    gemm_int8(Matrix<const int8_t> A, Matrix<const int8_t> B, Matrix<Output> C, Epilogue epilogue) {
  __shared__ SwizzledTile<kTileM> a_tile;
  __shared__ SwizzledTile<kTileN> b_tile;

  const int tile_row = blockIdx.y * kTileM, tile_col = blockIdx.x * kTileN;
  const int warp = threadIdx.x / kWarpSize;
  WarpTile<kWarpM, kWarpN> warp_tile(warp / kWarpsAcross * kWarpM, warp % kWarpsAcross * kWarpN);

  for (int k0 = 0; k0 < A.cols; k0 += kTileK) {
    copy_tile<kThreads>(a_tile, A, tile_row, k0);
    copy_tile<kThreads>(b_tile, B, tile_col, k0);
    __syncthreads();
    warp_tile.multiply(a_tile, b_tile);
    __syncthreads();
  }

  warp_tile.store(C, tile_row, tile_col, epilogue);
}
