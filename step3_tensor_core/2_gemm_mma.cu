// mma with ldmatrix: the instructions underneath WMMA, whose layouts are documented.
//
// Each lane now names the row of shared memory that it wants, and knows which accumulators it
// holds. So results go from registers straight to C, and the tiles' layout becomes ours to choose.

#include "gemm/epilogue.cuh"
#include "gemm/tile_copy.cuh"
#include "ptx/mma.cuh"

constexpr int kTileM = 128, kTileN = 128;
constexpr int kWarpM = 64, kWarpN = 64;
constexpr int kWarpsAcross = kTileN / kWarpN;
constexpr int kThreads = kTileM / kWarpM * kWarpsAcross * kWarpSize;
static_assert(kTileM % kWarpM == 0 && kTileN % kWarpN == 0, "warps must cover the tile");

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    gemm_mma(Matrix<const Element> A, Matrix<const Element> B, Matrix<Output> C,
             Epilogue epilogue) {
  __shared__ PlainTile<kTileM> a_tile;
  __shared__ PlainTile<kTileN> b_tile;

  const int tile_row = blockIdx.y * kTileM, tile_col = blockIdx.x * kTileN;
  const int warp = threadIdx.x / kWarpSize, lane = lane_index();
  const int warp_row = warp / kWarpsAcross * kWarpM, warp_col = warp % kWarpsAcross * kWarpN;

  float acc[kWarpM / 16][kWarpN / 8][4] = {};  // fragments of 16 x 8, four values a lane
  for (int k0 = 0; k0 < A.cols; k0 += kTileK) {
    copy_tile<kThreads>(a_tile, A, tile_row, k0);
    copy_tile<kThreads>(b_tile, B, tile_col, k0);
    __syncthreads();

    // One mma takes 16 elements of K, which is two chunks.
#pragma unroll
    for (int chunk = 0; chunk < kRowChunks; chunk += 2) {
      uint32_t a[kWarpM / 16][4], b[kWarpN / 16][4];
      for (int m = 0; m < kWarpM / 16; ++m) {
        // Rows 0-7 and 8-15 of the first chunk, then of the second: one fragment of A.
        ldmatrix_x4(a[m], &a_tile.at(warp_row + 16 * m + lane % 16, chunk + lane / 16));
      }
      for (int n = 0; n < kWarpN / 16; ++n) {
        // Both chunks of columns 0-7, then of columns 8-15: two fragments of B.
        const int col = warp_col + 16 * n + lane / 16 * 8 + lane % 8;
        ldmatrix_x4(b[n], &b_tile.at(col, chunk + lane / 8 % 2));
      }
#pragma unroll
      for (int m = 0; m < kWarpM / 16; ++m) {
#pragma unroll
        for (int n = 0; n < kWarpN / 16; ++n) {
          mma<Element>(acc[m][2 * n], a[m], b[n][0], b[n][1]);
          mma<Element>(acc[m][2 * n + 1], a[m], b[n][2], b[n][3]);
        }
      }
    }
    __syncthreads();
  }

#pragma unroll
  for (int m = 0; m < kWarpM / 16; ++m) {
    const int top = tile_row + warp_row + 16 * m;
    store_strip(acc[m], C, blockIdx.z, top, tile_col + warp_col, epilogue);
  }
}
