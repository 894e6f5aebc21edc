// Stream-K: the steps of the last tiles are dealt out evenly, so that several workers share a tile.
//
// A worker is a block, or a cluster of blocks that work as one. The worker that has a tile's last
// step owns the tile. The others leave their accumulators in global memory, and the owner adds
// those in a fixed order, so the result is the same every time.

#pragma once

#include <base/vector.cuh>
#include <gemm/tensor_types.cuh>

// Some steps of one tile: from `begin` to before `end`.
struct Piece {
  int tile, begin, end;
};

struct StreamK {
  int steps;         // of one tile
  int whole_tiles;   // the first ones, which the workers take in turn
  int shared_tiles;  // the rest
  int sharers;       // how many workers divide those. Each gets at least one step
  Sum* partials;     // room for one strip from each consumer warp
  int* ready;        // for each of those strips, 0 until it has been written

  // Where a worker's share begins, among the steps of all the shared tiles.
  __device__ int boundary(int worker) const {
    if (shared_tiles == 0) return 0;
    return uint32_t(shared_tiles) * steps * min(worker, sharers) / sharers;
  }

  // Calls take(piece) for all of a worker's pieces. It goes through its share backwards, so what
  // another worker waits for comes first, and what it must wait for itself comes last.
  template <typename Take>
  __device__ void for_each_piece(int worker, int workers, Take take) const {
    const int first = boundary(worker);
    int whole = worker, end = boundary(worker + 1);
    while (whole < whole_tiles || end > first) {
      Piece piece{whole, 0, steps};
      if (whole < whole_tiles) {
        whole += workers;
      } else {
        const int tile = (end - 1) / steps, begin = max(tile * steps, first);
        piece = {whole_tiles + tile, begin - tile * steps, end - tile * steps};
        end = begin;
      }
      take(piece);
    }
  }

  // By a warp whose piece stops short of its tile's end. The strip keeps the order of its
  // registers.
  template <int kCount>
  __device__ void hand_over(const Sum (&acc)[kCount][4], int strip) const {
    Sum* own = partials + (size_t(strip) * kCount * kWarpSize + lane_index()) * 4;
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      store_vector<4, Sum>(own + n * kWarpSize * 4, {acc[n][0], acc[n][1], acc[n][2], acc[n][3]});
    }
    __syncwarp();
    if (lane_index() == 0) {  // a release: whoever sees the 1 also sees the strip
      asm volatile("st.release.gpu.global.s32 [%0], 1;" ::"l"(ready + strip) : "memory");
    }
  }

  // By a warp of the owner: waits for a strip, and adds it.
  template <int kCount>
  __device__ void take_over(Sum (&acc)[kCount][4], int strip) const {
    for (int written = 0; !written;) {
      asm volatile("ld.acquire.gpu.global.s32 %0, [%1];"
                   : "=r"(written)
                   : "l"(ready + strip)
                   : "memory");
    }
    const Sum* theirs = partials + (size_t(strip) * kCount * kWarpSize + lane_index()) * 4;
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      const auto part = load_vector<4>(theirs + n * kWarpSize * 4);
      for (int i = 0; i < 4; ++i) acc[n][i] += part[i];
    }
  }

  // Whether this worker, which comes before the tile's owner, has a piece of the tile.
  __device__ bool has_piece(int worker, int tile) const {
    return worker >= 0 && boundary(worker + 1) > (tile - whole_tiles) * steps;
  }
};
