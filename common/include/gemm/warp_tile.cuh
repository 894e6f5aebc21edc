// One warp's share of a tensor-core product: the inner loop that gemm_mma writes out.

#pragma once

#include <base/swizzle.cuh>
#include <gemm/epilogue.cuh>
#include <ptx/mma.cuh>

// kM x kN accumulators, as fragments of 16 x 8.
template <int kM, int kN>
struct WarpTile {
  static_assert(kM % 16 == 0 && kN % 16 == 0, "one ldmatrix covers 16 rows");

  Sum acc[kM / 16][kN / 8][4] = {};
  int row, col;  // of its corner, within the block's tile

  __device__ WarpTile(int row, int col) : row(row), col(col) {}

  // Adds the product of two tiles in shared memory. It counts K in bytes, so any Element will do.
  template <typename TileA, typename TileB>
  __device__ void multiply(TileA& a_tile, TileB& b_tile) {
    const int lane = lane_index();
#pragma unroll
    for (int chunk = 0; chunk < kRowChunks; chunk += 2) {
      uint32_t a[kM / 16][4], b[kN / 16][4];
      for (int m = 0; m < kM / 16; ++m) {
        ldmatrix_x4(a[m], &a_tile.at(row + 16 * m + lane % 16, chunk + lane / 16));
      }
      for (int n = 0; n < kN / 16; ++n) {
        ldmatrix_x4(b[n],
                    &b_tile.at(col + 16 * n + lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2));
      }
#pragma unroll
      for (int m = 0; m < kM / 16; ++m) {
#pragma unroll
        for (int n = 0; n < kN / 16; ++n) {
          mma<Element>(acc[m][2 * n], a[m], b[n][0], b[n][1]);
          mma<Element>(acc[m][2 * n + 1], a[m], b[n][2], b[n][3]);
        }
      }
    }
  }

  __device__ void store(const Matrix<Output>& C, int tile_row, int tile_col,
                        const Epilogue& epilogue) {
#pragma unroll
    for (int m = 0; m < kM / 16; ++m) {
      store_strip(acc[m], C, blockIdx.z, tile_row + row + 16 * m, tile_col + col, epilogue);
    }
  }
};
