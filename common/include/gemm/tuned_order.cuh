// The order of tiles, and of steps along K, with the choices that a GemmConfig can make.

#pragma once

#include <gemm/tile_order.cuh>

#ifndef BAND  // in tiles, or 0 for 2048 rows or columns
#define BAND 0
#endif
#ifndef BANDS_OF_COLUMNS
#define BANDS_OF_COLUMNS false
#endif
#ifndef SHUFFLE_K
#define SHUFFLE_K false
#endif

template <int kHigh, int kWide>
using Bands = TileOrder<kHigh, kWide, BAND ? BAND : 2048 / kHigh>;

// Bands of columns are the bands of rows of C transposed.
template <int kTileM, int kTileN>
struct BandsOfColumns : Bands<kTileN, kTileM> {
  __device__ BandsOfColumns(int batches, int M, int N) : Bands<kTileN, kTileM>(batches, N, M) {}

  __device__ TileCorner operator[](uint32_t index) const {
    const auto [batch, col, row] = Bands<kTileN, kTileM>::operator[](index);
    return {batch, row, col};
  }
};

template <int kTileM, int kTileN>
using TunedOrder = Either<BANDS_OF_COLUMNS, BandsOfColumns<kTileM, kTileN>, Bands<kTileM, kTileN>>;

// The part of K to take in place of that at k0. Shuffled, tile number `tile` starts so many steps
// on and wraps round, so that blocks do not all ask for the same bytes at the same moment.
template <int kStep>
__device__ inline int shuffled(int k0, int K, uint32_t tile) {
  return SHUFFLE_K ? (k0 / kStep + tile) % ceil_div(K, kStep) * kStep : k0;
}
