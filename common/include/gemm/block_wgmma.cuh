// On Hopper, wgmma can take a WarpTile's place: it reads the same swizzled tiles (see step 7).

#pragma once

#include <gemm/warp_tile.cuh>
#include <ptx/tma.cuh>
#include <ptx/wgmma.cuh>

// Each warp has 16 rows of all the block's columns, and four warps multiply together.
template <int kN>
struct WgmmaTile : WarpTile<16, kN> {
  using WarpTile<16, kN>::WarpTile;

  // This only starts the product.
  template <typename TileA, typename TileB>
  __device__ void multiply(TileA& a_tile, TileB& b_tile) {
    const int top = warp_index() / 4 * kWgmmaM;
    const uint64_t a = wgmma_descriptor(shared_address(a_tile.chunks[top]), 0);
    const uint64_t b = wgmma_descriptor(shared_address(&b_tile), 0);
    wgmma_begin();
#pragma unroll
    for (int chunk = 0; chunk < kRowChunks; chunk += 2) {
      wgmma<Element, true, true>(this->acc[0], a + chunk, b + chunk, true);
    }
    wgmma_commit();
  }
};
