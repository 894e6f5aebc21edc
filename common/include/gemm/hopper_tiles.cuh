// The tiles of a Hopper product: TMA writes them and wgmma reads them, in either layout.

#pragma once

#include <gemm/matrix.cuh>
#include <gemm/tile_k.cuh>
#include <ptx/tma.cuh>
#include <ptx/wgmma_fp8.cuh>

constexpr int kSlices = kRowBytes / 32;  // one wgmma takes 32 bytes of K

// kWidth rows of A, or columns of B, by kTileK. TMA moves boxes whose rows are 128 bytes long:
//   K contiguous:       one box, with a row for each m (or n);
//   M or N contiguous:  a box for every 64 of them, with a row for each k.
template <int kWidth, bool kAlongK>
struct OperandTile {
  static constexpr bool kIsAlongK = kAlongK;
  static constexpr int kBoxCols = kRowBytes / sizeof(Element);
  static constexpr int kBoxRows = kAlongK ? kWidth : kTileK;
  static constexpr int kBoxes = kAlongK ? 1 : ceil_div(kWidth, kBoxCols);

  SwizzledTile<kBoxRows> boxes[kBoxes];

  // Starts the copy of the tile at (first, k0). If kBlocks blocks of a cluster need the same tile,
  // each fetches its part of every box for all of them, through a map with boxes that much shorter.
  template <int kBlocks = 1>
  __device__ void load(const TensorMap& map, int batch, int first, int k0, Mbarrier& barrier,
                       int rank = 0) {
    const int part = rank * (kBoxRows / kBlocks);
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const int row = (kAlongK ? first : k0) + part, col = kAlongK ? k0 : first + box * kBoxCols;
      if constexpr (kBlocks == 1) {
        tma_load(&boxes[box], map, batch, row, col, barrier);
      } else {
        tma_multicast<kBlocks>(boxes[box].chunks[part], map, batch, row, col, barrier);
      }
    }
  }

  // For one slice of K, starting at row (or column) `first` of the tile: a multiple of 64. The next
  // slice lies 32 bytes along a row, or 16 rows down; a descriptor's low bits count those in
  // chunks.
  __device__ uint64_t descriptor(int first, int slice) const {
    constexpr int kSliceChunks = kAlongK ? 2 : 16 * kRowChunks;
    const uint32_t start = shared_address(boxes) + first * kRowBytes;
    return wgmma_descriptor(start, sizeof(boxes[0])) + slice * kSliceChunks;
  }
};

// Both operands, for one step along K.
template <int kTileM, int kTileN>
struct Stage {
  static_assert(kTileM % kWgmmaM == 0, "each warpgroup takes 64 rows");

  OperandTile<kTileM, A_ALONG_K> a;
  OperandTile<kTileN, B_ALONG_K> b;

  // Starts one warpgroup's product as one group of wgmmas. Unless `add`, it replaces the
  // accumulators. fp8 is different: its product is done on return, and is always added.
  __device__ void multiply(Sum (&acc)[kTileN / 8][4], int warpgroup, bool add) const {
    if constexpr (kIsFp8<Element>) return multiply_fp8<Element>(acc, a, b, warpgroup);
    wgmma_begin();
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      wgmma<Element, A_ALONG_K, B_ALONG_K>(acc, a.descriptor(warpgroup * kWgmmaM, slice),
                                           b.descriptor(0, slice), add || slice > 0);
    }
    wgmma_commit();
  }
};
