// The order in which a persistent kernel's blocks take the tiles of C.

#pragma once

#include <base/basics.cuh>

struct TileCorner {
  int batch, row, col;
};

// Tiles are numbered down the columns of a band of rows, band after band. The tiles that are in
// work at one time then form a rough square, which needs the least of A and B, and so the L2 cache
// serves most of the loads.
template <int kTileM, int kTileN, int kBand = 2048 / kTileM>  // a band is kBand tiles high
struct TileOrder {
  int down, across, count;

  __device__ TileOrder(int batches, int M, int N)
      : down(ceil_div(M, kTileM)), across(ceil_div(N, kTileN)), count(batches * down * across) {}

  __device__ TileCorner operator[](uint32_t index) const {
    const uint32_t in_matrix = index % (down * across), in_band = in_matrix % (kBand * across);
    const int top = in_matrix / (kBand * across) * kBand;
    const uint32_t height = min(kBand, down - top);  // the last band may be shorter
    const int batch = index / (down * across), m = top + in_band % height, n = in_band / height;
    return {batch, m * kTileM, n * kTileN};
  }
};
