// W4A16 for up to 16 tokens on Hopper, in any format that has tiles.
//
// As in step 4's w4a16_mma, warps divide K, and scales are applied to the sums. But that rung keeps
// its loads in registers, so a block has room for few rows, and each of the many blocks reads all
// of x. Here each warp has a ring in shared memory, which TMA fills, and a block takes up to seven
// bands of 16 rows.
//
// A block needs half of an SM. The other half is for the next kernel's block, whose weights arrive
// while this one finishes.

#include "base/swizzle.cuh"
#include "gemm/cluster_sum.cuh"
#include "ptx/tma.cuh"
#include "quant/pair_table.cuh"

#ifndef TOKENS  // the library picks these to suit the shape
#define TOKENS 16
#define ROWS 64
#define SPLIT 2
#endif

#ifndef WEIGHTS
#define WEIGHTS Q4_KWeights
#endif
using Weights = WEIGHTS;

constexpr int kTokens = TOKENS, kRows = ROWS;
constexpr int kSplit = SPLIT;  // blocks that divide K
constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;
constexpr int kStride = kSplit * kWarps;  // from one of a warp's steps to its next
constexpr int kBands = kRows / kPackedRows, kFragments = kTokens / 8;
using Accumulators = float[kFragments][4];  // of one band

// The next kernel starts when a warp has about 14 tiles to go. Much earlier, its loads would delay
// ours. Later, some SMs would be empty already, and would get two of its blocks.
constexpr int kLastSteps = (14 + kBands / 2) / kBands;

// A step of Q4_0 or NF4 is so short that a prefetch costs more than it saves.
constexpr bool kPrefetches = !kSameType<Weights::Tile, PackedTile>;

using XTile = SwizzledTile<kTokens>;
struct __align__(128) Stage {
  Weights::Tile bands[kBands];
};

// A tile of x goes to registers as soon as it has come, so x needs one stage fewer.
constexpr int kRingBytes = (112 * 1024 - kTableBytes<Weights>) / kWarps;
constexpr int kStages = (kRingBytes + sizeof(XTile)) / (sizeof(Stage) + sizeof(XTile));
static_assert(kStages >= 2, "the ring has no room for so many rows");

struct Ring {
  XTile x[kStages - 1];
  Stage stages[kStages];
};

struct Shared {
  union {
    Ring ring;
    ClusterSum<kTokens, kRows> partial;
  } warps[kWarps];
  Mbarrier full[kWarps][kStages];
};

// Has L2 fetch the box that tma_load would copy.
__device__ void tma_prefetch(const TensorMap& map, int batch, int row, int col) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map),
               "r"(col), "r"(row), "r"(batch)
               : "memory");
}

// After this, TMA may overwrite what the warp has read. Without the fence a load may still be
// queued, and on a busy SM a copy can overtake it.
__device__ void finish_reading() {
  fence_for_tma();
  __syncwarp();
}

// The offsets' term, offset * the sum of x, is a small GEMM too. It runs in tf32, which keeps 11 of
// a float's 24 bits, so both factors go in as an upper and a lower part. Two blocks, times two
// parts of an offset, times two of a sum, fill the K of one mma.
__device__ float upper_part(float value) {
  return __uint_as_float(__float_as_uint(value) & 0xffffe000);
}

// c += (the upper and the lower part of the offsets of two rows) * a part of a sum.
__device__ void add_offsets(float (&c)[4], float2 offsets, float sum) {
  const float2 upper = {upper_part(offsets.x), upper_part(offsets.y)};
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %8}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(__float_as_uint(upper.x)), "r"(__float_as_uint(upper.y)),
        "r"(__float_as_uint(offsets.x - upper.x)), "r"(__float_as_uint(offsets.y - upper.y)),
        "r"(__float_as_uint(sum)));
}

// A lane's share of 64 columns of x, which serves every band.
struct Activations {
  uint32_t b[2][kFragments][4];
  // Lane 4g + t has the sum of block t / 2 of token g: its upper part if t is even, else its lower.
  float sums[kFragments];

  __device__ explicit Activations(XTile& tile) {
    const int lane = lane_index();
#pragma unroll
    for (int n = 0; n < kFragments; ++n) {
      float c[4] = {};
      for (int block = 0; block < 2; ++block) {
        ldmatrix_x4(b[block][n], &tile.at(8 * n + lane % 8, 4 * block + lane / 8));
        // As mma's A, these registers have half of token g in row g, and the rest in row g + 8.
        // B has ones in four columns for each block.
        const uint32_t ones = lane / 16 == block ? kOnes : 0;
        if (Weights::kHasOffsets) mma<Element>(c, b[block][n], ones, ones);
      }
      const float sum = c[0] + c[2];
      sums[n] = lane % 2 ? sum - upper_part(sum) : upper_part(sum);
    }
  }
};

// acc += a tile times x.
template <typename Weights>
__device__ void multiply(Accumulators& acc, const Weights& weights, const Activations& x) {
#pragma unroll
  for (int block = 0; block < 2; ++block) multiply_codes(acc, weights, block, x.b[block]);
  if constexpr (Weights::kHasOffsets) {
    const float2 offsets = weights.slice_offset(lane_index() % 4);
    for (int n = 0; n < kFragments; ++n) add_offsets(acc[n], offsets, x.sums[n]);
  }
}

#ifdef CODE_BOOK
// A code book's tile has one scale for each row, so all four of its slices add up first.
__device__ void multiply(Accumulators& acc, const TableWeights& weights, const Activations& x) {
  Accumulators unscaled = {};
#pragma unroll
  for (int slice = 0; slice < kTileSlices; ++slice) {
    for (int n = 0; n < kFragments; ++n) {
      const uint32_t* b = &x.b[slice / 2][n][slice % 2 * 2];
      multiply_slice(unscaled[n], weights, slice, b[0], b[1]);
    }
  }
  const float2 scale = weights.slice_scale(0);
  for (int n = 0; n < kFragments; ++n) {
    for (int i = 0; i < 4; ++i) acc[n][i] += (i < 2 ? scale.x : scale.y) * unscaled[n][i];
  }
}
#endif

// A thread adds up four rows of one token, over all the warps of the cluster, and writes them.
__device__ void add_and_store(const Shared& shared, const Element* bias, Element* y, int M, int N) {
  const int top = blockIdx.x * kRows, vectors = M * (kRows / 4);
  for (int i = blockIdx.z * kThreads + threadIdx.x; i < vectors; i += kSplit * kThreads) {
    const int token = i / (kRows / 4), row = i % (kRows / 4) * 4, left = N - top - row;
    FourSums total;
    for (int j = 0; j < 4; ++j) total[j] = bias && j < left ? float(bias[top + row + j]) : 0.0f;
#pragma unroll
    for (int w = 0; w < kSplit * kWarps; ++w) {
      shared.warps[w % kWarps].partial.add_to<kSplit>(total, token, row, w / kWarps);
    }
    store_four(y + static_cast<size_t>(token) * N + top + row, total, N, left);
  }
}

// M is at most kTokens. TMA is slow to fill rows that lie outside an array, so a box of x has M.
extern "C" __global__ void __launch_bounds__(kThreads, 2)
#if SPLIT > 1
    __cluster_dims__(1, 1, kSplit)
#endif
        w4a16_ring(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap W,
                   const Element* bias, Element* y, int M, int N, int K) {
  Shared& shared = dynamic_shared<Shared>();
  const int warp = warp_index(), lane = lane_index(), steps = ceil_div(K, kPackedK);
  const int first_band = blockIdx.x * kBands, first_step = blockIdx.z * kWarps + warp;
  Ring& ring = shared.warps[warp].ring;
  Mbarrier(&full)[kStages] = shared.full[warp];

  // A step's barrier waits for its weights and for its x.
  const auto load_weights = [&](int step, int slot) {
    if (lane != 0 || step >= steps) return;
    full[slot].arrive_expecting(sizeof(Stage::bands) + M * kRowBytes);
    tma_load(&ring.stages[slot], W, first_band, step, 0, full[slot]);
  };
  const auto load_x = [&](int step, int x_slot, int slot) {
    if (lane != 0 || step >= steps) return;
    tma_load(&ring.x[x_slot], x, 0, 0, step * kPackedK, full[slot]);
  };

  if (lane == 0) {
    prefetch(x);
    for (Mbarrier& barrier : full) barrier.init(1);
    publish_mbarriers();
  }
  __syncwarp();

  // The weights are nobody's result, so the whole ring fills before x exists.
  for (int slot = 0; slot < kStages; ++slot) load_weights(first_step + slot * kStride, slot);
#pragma unroll
  for (int first = 0; first < kTokens; first += kWarpSize / kRowChunks) {
    const int token = first + lane / kRowChunks;
    for (XTile& tile : ring.x) {
      if (token >= M) tile.chunks[token][lane % kRowChunks] = {};
    }
  }
  __syncwarp();
  if constexpr (kTableBytes<Weights> > 0) {
    fill_table<Weights>();
    __syncthreads();
  }
  wait_for_previous_kernel();
  for (int slot = 0; slot < kStages - 1; ++slot) load_x(first_step + slot * kStride, slot, slot);

  Accumulators acc[kBands] = {};
  RingPosition<kStages> now;
  RingPosition<kStages - 1> x_now;
#pragma unroll 1
  for (int step = first_step, previous = kStages - 1; step < steps; step += kStride) {
    if (step + kLastSteps * kStride >= steps) let_next_kernel_start();
    full[now.slot].wait(now.phase);
    const Activations activations(ring.x[x_now.slot]);
    finish_reading();
    const int refill = step + kStages * kStride;
    load_x(refill - kStride, x_now.slot, previous);
    // The stage is not free until the end of the step. Its next weights can wait in L2.
    if (kPrefetches && lane == 0 && refill < steps) tma_prefetch(W, first_band, refill, 0);
#pragma unroll
    for (int r = 0; r < kBands; ++r) {
      multiply(acc[r], Weights::of(ring.stages[now.slot].bands[r], lane), activations);
    }
    finish_reading();
    load_weights(refill, now.slot);
    previous = now.slot;
    now.advance();
    x_now.advance();
  }

  // Each warp leaves its partial sums in its ring's place.
  for (int r = 0; r < kBands; ++r) shared.warps[warp].partial.put(acc[r], r * kPackedRows);
  if (kSplit > 1) {
    cluster_sync_memory();
  } else {
    __syncthreads();
  }
  add_and_store(shared, bias, y, M, N);
  if (kSplit > 1) cluster_sync();  // a block may not leave while another reads its partial sums
}
