// What the host has decided about a launch of gemm_any_shape, and a block's place in that.

#pragma once

#include <gemm/operand_stream.cuh>
#include <gemm/stream_k.cuh>
#include <gemm/tile_order.cuh>

// If the operands are swapped, the kernel computes Cᵀ = B Aᵀ. `a` is then the caller's B, and the
// tiles are those of Cᵀ. Only the epilogue has to know.
struct GemmPlan {
  OperandStream a, b;
  TensorMap c;
  StreamK stream;
  int tiles_m, tiles_n;  // how many workers' tiles cover one matrix
  int parts;  // blocks of a cluster that divide a tile's K. If several, operands are swapped
  int swapped;
  int one_piece;  // whether every block has at most one piece
};

// The grid's x runs through a cluster, and its y through the clusters. With several parts, each
// block is a worker. Otherwise the cluster is: blocks above each other share B, and blocks side by
// side share A.
template <int kTileM, int kTileN>
struct BlockPlace {
  const GemmPlan& plan;
  int batches;
  int blocks;  // of a worker
  int worker;
  int down, across;  // this block's place in the worker

  __device__ BlockPlace(const GemmPlan& plan, int batches)
      : plan(plan), batches(batches), blocks(plan.a.receivers * plan.b.receivers) {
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
    // L2 serves neighbours faster if they read the same rows. So tall workers go side by side, and
    // wide ones above each other.
    const bool tall = kTileM * plan.b.receivers > kTileN * plan.a.receivers;
    const TileOrder<1, 1, 16> order(batches, tall ? plan.tiles_n : plan.tiles_m,
                                    tall ? plan.tiles_m : plan.tiles_n);
    plan.stream.for_each_piece(worker, gridDim.y, [&](Piece piece) {
      const auto [batch, fast, slow] = order[piece.tile];
      const int m = tall ? slow : fast, n = tall ? fast : slow;
      const int row = m * plan.b.receivers + down, col = n * plan.a.receivers + across;
      take(piece, TileCorner{batch, row * kTileM, col * kTileN});
    });
  }
};
