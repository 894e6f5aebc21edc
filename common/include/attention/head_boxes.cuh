// Attention's tiles on Hopper: TMA writes them, and wgmma makes its two products from them.

#pragma once

#include <attention/head_tile.cuh>
#include <ptx/tma.cuh>
#include <ptx/wgmma.cuh>

// As in warp_index: the compiler learns that all lanes agree, and computes what follows only once.
__device__ inline int uniform(int value) { return __shfl_sync(0xffffffff, value, 0); }

// Starts the copy of a tile, box by box, and arrives at the barrier, which then waits for its
// bytes.
template <int kRows>
__device__ inline void tma_load_rows(HeadTile<kRows>& tile, const TensorMap& map, int batch,
                                     int head, int first, Mbarrier& barrier) {
  barrier.arrive_expecting(sizeof(tile));
#pragma unroll
  for (int box = 0; box < kDim / 64; ++box) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(&tile.boxes[box])),
        "l"(&map), "r"(64 * box), "r"(first), "r"(head), "r"(batch), "r"(shared_address(&barrier))
        : "memory");
  }
}

// Has L2 fetch such a tile.
__device__ inline void tma_prefetch_rows(const TensorMap& map, int batch, int head, int first) {
  for (int box = 0; box < kDim / 64; ++box) {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
                 "r"(64 * box), "r"(first), "r"(head), "r"(batch));
  }
}

// Starts dots = 64 rows of `own`, from `top` on, times each row of `other`, as one group.
template <int kRows, int kOthers>
__device__ inline void start_dot_rows(float (&dots)[kOthers / 8][4], const HeadTile<kRows>& own,
                                      int top, const HeadTile<kOthers>& other) {
  const uint64_t a = wgmma_descriptor(uniform(shared_address(&own) + top * kRowBytes), 0);
  const uint64_t b = wgmma_descriptor(uniform(shared_address(&other)), 0);
  wgmma_begin();
#pragma unroll
  for (int chunk = 0; chunk < kDimChunks; chunk += 2) {
    const int box = chunk / kRowChunks * kRowChunks, along = chunk % kRowChunks;
    wgmma<Element, true, true>(dots, a + box * kRows + along, b + box * kOthers + along, chunk > 0);
  }
  wgmma_commit();
}

// Starts acc += p * tile, as one group. wgmma transposes the tile, 16 rows at a time.
template <int kOthers>
__device__ inline void start_add_rows(Strip<kDim>& acc, const uint32_t (&p)[kOthers / 16][4],
                                      const HeadTile<kOthers>& tile) {
  const uint64_t b = wgmma_descriptor(uniform(shared_address(&tile)), sizeof(tile.boxes[0]));
  wgmma_begin();
#pragma unroll
  for (int k = 0; k < kOthers / 16; ++k) {
    wgmma_from_registers<Element, true, false>(acc, p[k], b + k * 16 * kRowChunks);
  }
  wgmma_commit();
}
