// WMMA: a warp multiplies two 16 x 16 matrices with one call, on the tensor cores.
//
// The plan is step 2's: tiles in shared memory, accumulators in registers. But the unit of work is
// now a fragment, a small matrix spread over a warp's registers in a layout that WMMA hides.
//
// From here on A is M x K and B is stored as N x K, as a linear layer's weights are.

#include <mma.h>

#include "gemm/blend.cuh"
#include "gemm/tile_copy.cuh"

namespace wmma = nvcuda::wmma;

constexpr int kTileM = 128, kTileN = 128;  // kTileK is 128 bytes: 64 elements
constexpr int kWarpM = 64, kWarpN = 32;
constexpr int kWarpsAcross = kTileN / kWarpN, kWarps = kTileM / kWarpM * kWarpsAcross;
constexpr int kThreads = kWarps * kWarpSize;
static_assert(kTileM % kWarpM == 0 && kTileN % kWarpN == 0, "warps must cover the tile");

using FragmentA = wmma::fragment<wmma::matrix_a, 16, 16, 16, Element, wmma::row_major>;
using FragmentB = wmma::fragment<wmma::matrix_b, 16, 16, 16, Element, wmma::col_major>;
using FragmentC = wmma::fragment<wmma::accumulator, 16, 16, 16, float>;

extern "C" __global__ void __launch_bounds__(kThreads)
    gemm_wmma(Matrix<const Element> A, Matrix<const Element> B, Matrix<Output> C, float alpha,
              float beta) {
  __shared__ PlainTile<kTileM> a_tile;
  __shared__ PlainTile<kTileN> b_tile;
  __shared__ __align__(32) float results[kWarps][16 * 16];

  const int tile_row = blockIdx.y * kTileM, tile_col = blockIdx.x * kTileN;
  const int warp = threadIdx.x / kWarpSize;
  const int warp_row = warp / kWarpsAcross * kWarpM, warp_col = warp % kWarpsAcross * kWarpN;

  FragmentC acc[kWarpM / 16][kWarpN / 16];
  for (auto& strip : acc) {
    for (auto& fragment : strip) wmma::fill_fragment(fragment, 0.0f);
  }

  for (int k0 = 0; k0 < A.cols; k0 += kTileK) {
    copy_tile<kThreads>(a_tile, A, tile_row, k0);
    copy_tile<kThreads>(b_tile, B, tile_col, k0);
    __syncthreads();

#pragma unroll
    for (int k = 0; k < kTileK; k += 16) {
      FragmentA a[kWarpM / 16];
      FragmentB b[kWarpN / 16];
      for (int m = 0; m < kWarpM / 16; ++m) {
        const auto* row = reinterpret_cast<Element*>(a_tile.chunks[warp_row + 16 * m]);
        wmma::load_matrix_sync(a[m], row + k, kTileK);
      }
      for (int n = 0; n < kWarpN / 16; ++n) {
        const auto* column = reinterpret_cast<Element*>(b_tile.chunks[warp_col + 16 * n]);
        wmma::load_matrix_sync(b[n], column + k, kTileK);
      }
      for (int m = 0; m < kWarpM / 16; ++m) {
        for (int n = 0; n < kWarpN / 16; ++n) wmma::mma_sync(acc[m][n], a[m], b[n], acc[m][n]);
      }
    }
    __syncthreads();
  }

  // No lane knows which elements it holds, so to respect C's edges they go by shared memory.
#pragma unroll
  for (int m = 0; m < kWarpM / 16; ++m) {
#pragma unroll
    for (int n = 0; n < kWarpN / 16; ++n) {
      wmma::store_matrix_sync(results[warp], acc[m][n], 16, wmma::mem_row_major);
      __syncwarp();
      for (int i = lane_index(); i < 16 * 16; i += kWarpSize) {
        const int row = tile_row + warp_row + 16 * m + i / 16;
        const int col = tile_col + warp_col + 16 * n + i % 16;
        if (C.contains(row, col)) blend(*C.at(blockIdx.z, row, col), results[warp][i], alpha, beta);
      }
      __syncwarp();
    }
  }
}
