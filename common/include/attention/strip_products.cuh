// Attention's two products with mma, for a warp that owns a strip of 16 rows.

#pragma once

#include <attention/head_tile.cuh>
#include <ptx/mma.cuh>

// dots = the warp's rows of `own`, from `top` on, times each row of `other`. This is step 3's loop.
template <int kRows, int kOthers>
__device__ inline void dot_rows(float (&dots)[kOthers / 8][4], HeadTile<kRows>& own, int top,
                                HeadTile<kOthers>& other) {
  const int lane = lane_index();
  clear(dots);
#pragma unroll
  for (int chunk = 0; chunk < kDimChunks; chunk += 2) {
    uint32_t a[4], b[4];
    ldmatrix_x4(a, &own.at(top + lane % 16, chunk + lane / 16));
#pragma unroll
    for (int n = 0; n < kOthers / 16; ++n) {
      ldmatrix_x4(b, &other.at(16 * n + lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2));
      mma<Element>(dots[2 * n], a, b[0], b[1]);
      mma<Element>(dots[2 * n + 1], a, b[2], b[3]);
    }
  }
}

// acc += p * tile. This sum runs down the tile's columns, so ldmatrix has to transpose.
template <int kOthers>
__device__ inline void add_rows(Strip<kDim>& acc, const float (&p)[kOthers / 8][4],
                                HeadTile<kOthers>& tile) {
  const int lane = lane_index();
  RoundedStrip<kOthers> a;
  round_strip(a, p);
#pragma unroll
  for (int k = 0; k < kOthers / 16; ++k) {
#pragma unroll
    for (int chunk = 0; chunk < kDimChunks; chunk += 2) {
      uint32_t b[4];
      ldmatrix_x4_transposed(b, &tile.at(16 * k + lane % 16, chunk + lane / 16));
      mma<Element>(acc[chunk], a[k], b[0], b[1]);
      mma<Element>(acc[chunk + 1], a[k], b[2], b[3]);
    }
  }
}
