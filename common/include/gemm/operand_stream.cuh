// How a block fetches one operand's tiles, when the launch says which blocks share them.
//
// TMA fills the part of a box that lies outside the matrix with zeros, but far more slowly than it
// loads. One block at an edge would hold up the whole launch, so boxes stop at the edges of M and
// N.

#pragma once

#include <gemm/hopper_tiles.cuh>

struct OperandMaps {
  TensorMap usual;  // its box is one receiver's part of a tile's box
  TensorMap edge;   // the same, with only the rows that are left at the matrix's edge, if any
};

struct OperandStream {
  int extent;     // the operand's M or N
  int receivers;  // 1, 2 or 4 blocks of a cluster need the same tile. Each fetches for all
  int read_once;  // whether no other cluster needs the tile, so that L2 need not keep it

  // Dividing by `receivers` is a shift by so much. A real division would delay the first load.
  __device__ int log2_receivers() const { return receivers / 2; }
};

// How many rows of 128 bytes TMA fills, in the tile that starts at `first`. They are its first.
template <typename Tile>
__device__ inline int filled_rows(const OperandStream& stream, int first) {
  const int inside = max(stream.extent - first, 0);
  if (Tile::kIsAlongK) return min(inside, Tile::kBoxRows);
  return min(ceil_div(inside, Tile::kBoxCols), Tile::kBoxes) * Tile::kBoxRows;
}

// What one block loads of an operand, for one tile of C.
template <typename Tile>
struct TileLoads {
  const TensorMap* map;
  int batch, first;
  int part;        // the row at which this block's part of a box starts
  int boxes;       // of which it has a part to load
  int bytes;       // that all the receivers bring in a step
  uint16_t ranks;  // a bit for each receiver, or 0 without a multicast
  bool read_once;
  uint64_t evict_first;

  // This block is number `own` among the receivers.
  __device__ TileLoads(const OperandStream& stream, const OperandMaps& maps, int batch, int first,
                       int own, uint16_t ranks)
      : batch(batch), first(first), ranks(stream.receivers > 1 ? ranks : 0) {
    const int rows = filled_rows<Tile>(stream, first);
    const int share = Tile::kBoxRows >> stream.log2_receivers();
    part = own * share;
    bytes = rows * kRowBytes;
    if constexpr (Tile::kIsAlongK) {
      boxes = rows > part ? 1 : 0;
      map = rows < part + share ? &maps.edge : &maps.usual;
    } else {
      boxes = rows / Tile::kBoxRows;
      map = &maps.usual;
    }
    read_once = stream.read_once;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(evict_first));
  }

  // Calls visit(box, row, col) with the corner of each of this block's copies for a step.
  template <typename Visit>
  __device__ void for_each_box(int step, Visit visit) const {
#pragma unroll
    for (int box = 0; box < Tile::kBoxes; ++box) {
      const int k = step * kTileK, row = (Tile::kIsAlongK ? first : k) + part;
      if (box < boxes) visit(box, row, Tile::kIsAlongK ? k : first + box * Tile::kBoxCols);
    }
  }

  // Has L2 fetch a step. Whatever the kernel before still writes there will be seen all the same.
  __device__ void prefetch(int step) const {
    for_each_box(step, [&](int, int row, int col) {
      asm volatile(
          "cp.async.bulk.prefetch.tensor.3d.L2.global.L2::cache_hint [%0, {%1, %2, %3}], %4;" ::"l"(
              map),
          "r"(col), "r"(row), "r"(batch), "l"(evict_first));
    });
  }

  // clang-format off
#define TILE_LOAD(MODIFIERS, OPERANDS)                                                         \
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"   \
               MODIFIERS " [%0], [%1, {%2, %3, %4}], [%5]" OPERANDS ";"                        \
               :: "r"(shared_address(tile.boxes[box].chunks[part])), "l"(map), "r"(col),       \
                  "r"(row), "r"(batch), "r"(shared_address(&full)), "h"(ranks), "l"(evict_first) \
               : "memory")
  // clang-format on

  // Starts the copy of a step, and arrives at the barrier, which then waits for the tile's bytes.
  // What other clusters read too gets no cache hint: with any hint, those loads are much slower.
  __device__ void load(Tile& tile, int step, Mbarrier& full) const {
    full.arrive_expecting(bytes);
    for_each_box(step, [&](int box, int row, int col) {
      if (ranks && read_once) TILE_LOAD(".multicast::cluster.L2::cache_hint", ", %6, %7");
      if (ranks && !read_once) TILE_LOAD(".multicast::cluster", ", %6");
      if (!ranks && read_once) TILE_LOAD(".L2::cache_hint", ", %7");
      if (!ranks && !read_once) TILE_LOAD("", "");
    });
  }
#undef TILE_LOAD
};
