// What the host has decided about a launch of gemm_any_shape, and a block's place in that.

#pragma once

#include <base/divisor.cuh>
#include <gemm/operand_stream.cuh>
#include <gemm/stream_k.cuh>
#include <gemm/tile_order.cuh>

// As TileOrder, with its divisors worked out by the host, since they would delay the first load.
// L2 serves neighbours faster if they read the same rows, so for tall workers the order is turned:
// its bands are columns, and the numbers run along the rows.
struct PlannedOrder {
  static constexpr int kBand = 16;

  Divisor in_matrix, in_band;  // tiles
  Divisor last_height;         // of the band after the whole ones
  int whole_bands;
  int turned;

  // The corner counts in workers' tiles.
  __device__ TileCorner operator[](uint32_t index) const {
    const int batch = in_matrix.quotient(index), tile = in_matrix.remainder(index);
    const uint32_t band = in_band.quotient(tile), place = in_band.remainder(tile);
    const bool is_whole = band < whole_bands;
    const int m = band * kBand + (is_whole ? place % kBand : last_height.remainder(place));
    const int n = is_whole ? place / kBand : last_height.quotient(place);
    return {batch, turned ? n : m, turned ? m : n};
  }
};

// If the operands are swapped, the kernel computes Cᵀ = B Aᵀ. `a` is then the caller's B, and the
// tiles are those of Cᵀ. Only the epilogue has to know.
struct GemmPlan {
  OperandStream a, b;
  int parts;  // blocks of a cluster that divide a tile's K. If several, operands are swapped
  int swapped;
  int one_piece;  // whether every block has at most one piece
  PlannedOrder order;
  StreamK stream;
};

// A block's first read of each line of its parameters is a cache miss. With the maps apart, the
// numbers take few lines.
struct GemmMaps {
  OperandMaps a, b;
  TensorMap c;
};

// The grid's x runs through a cluster, and its y through the clusters. With several parts, each
// block is a worker. Otherwise the cluster is: blocks above each other share B, and blocks side by
// side share A.
template <int kTileM, int kTileN>
struct BlockPlace {
  const GemmPlan& plan;
  int blocks;  // of a worker
  int worker;
  int down, across;  // this block's place in the worker

  __device__ explicit BlockPlace(const GemmPlan& plan)
      : plan(plan), blocks(plan.a.receivers * plan.b.receivers) {
    const bool divided = plan.parts > 1;
    const int rank = divided ? 0 : blockIdx.x;
    worker = divided ? blockIdx.y * plan.parts + blockIdx.x : blockIdx.y;
    down = rank & (plan.b.receivers - 1);
    across = rank >> plan.b.log2_receivers();
  }

  // The blocks that share this one's tile of A, or of B, as a bit for each rank.
  __device__ uint16_t same_row() const {
    // Ranks run down the columns, so those of the first row are every one, second or fourth.
    const int first_row = plan.b.receivers == 1 ? 0xff : plan.b.receivers == 2 ? 0x55 : 0x11;
    return (first_row & ((1 << blocks) - 1)) << down;
  }
  __device__ uint16_t same_column() const {
    return ((1 << plan.b.receivers) - 1) << (across * plan.b.receivers);
  }

  // Calls take(piece, corner) for each of the block's pieces.
  template <typename Take>
  __device__ void for_each_piece(Take take) const {
    plan.stream.for_each_piece(worker, gridDim.y, [&](Piece piece) {
      const auto [batch, m, n] = plan.order[piece.tile];
      const int row = m * plan.b.receivers + down, col = n * plan.a.receivers + across;
      take(piece, TileCorner{batch, row * kTileM, col * kTileN});
    });
  }
};
