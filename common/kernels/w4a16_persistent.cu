// W4A16 for many tokens on Hopper, at any shape: the loop of step 7's w4a16_wgmma, in finer shares.
//
// That rung's tiles have one size, so its last wave may leave most SMs idle. Here a tile has from
// one to kGroups groups of 64 rows, with a warpgroup for each. The host chooses into how many tiles
// the rows are cut, so that every SM gets nearly the same number of groups. The blocks are
// persistent, and the next tile's operands arrive while the last one's results leave.
//
// Where there are too few tiles for that, each goes to a cluster, whose blocks divide K.

#include "gemm/cluster_sum.cuh"
#include "gemm/consumers.cuh"
#include "gemm/edge_rows.cuh"
#include "gemm/transposing_outbox.cuh"
#include "quant/pair_table.cuh"

#ifndef TOKENS  // the library picks these to suit the shape
#define TOKENS 128
#define GROUPS 3
#endif

#ifndef WEIGHTS
#define WEIGHTS PackedWeights
#endif
using Weights = WEIGHTS;

constexpr int kTokens = TOKENS, kGroups = GROUPS;
constexpr int kGroupWarps = kWarpgroupSize / kWarpSize;
using Accumulators = float[kTokens / 8][4];

// The producer's warpgroup gives its registers to the consumers.
constexpr int kConsumers = kGroups * kWarpgroupSize, kThreads = kConsumers + kWarpgroupSize;
constexpr int kProducerRegisters = 32;
constexpr int kConsumerRegisters = consumer_registers(kConsumers, kProducerRegisters);

// A warpgroup's results leave in boxes of so many tokens. It fills one while TMA reads the other.
constexpr int kBoxTokens = kTokens % 32 == 0 && kGroups < 3 ? 32 : 16;
using Boxes = SwizzledTile<kBoxTokens>[2];

// Each stage costs the consumers a wait, so it has as many tiles along K as leave room for three
// stages. A slot is the room for one such tile of x and of the weights, with its alignment.
constexpr int kRingBytes = 226 * 1024 - kTableBytes<Weights> - kGroups * sizeof(Boxes);
constexpr int kSlots =
    kRingBytes / (kTokens * kRowBytes + kGroups * kGroupWarps * sizeof(Weights::Tile) + 512);
constexpr int kDepth = kSlots >= 12 ? 4 : kSlots >= 6 ? 2 : 1;
constexpr int kStages = kSlots / kDepth;

struct Stage {
  SwizzledTile<kTokens> x[kDepth];
  Weights::Tile weights[kGroups * kGroupWarps][kDepth];
};

struct Shared {
  union {
    Stage stages[kStages];
    ClusterSum<kTokens, kWgmmaM> partial[kGroups];
  };
  Boxes outboxes[kGroups];
  Mbarrier full[kStages], empty[kStages];
};

struct Tile {
  int first_token, tokens, first_group, groups;
};

// How the host has divided the product.
struct Schedule {
  int M, N, y_stride;
  int token_tiles, tiles;
  int groups, larger;  // a tile has so many groups, and the first `larger` along N have one more
  int split;           // the blocks of a cluster
  int steps, longer;   // each of those takes so many stages, and the first `longer` one more

  // The larger tiles come first, so that the blocks get equal numbers of them.
  __device__ Tile tile(unsigned index) const {
    const int down = index / token_tiles, first_token = index % token_tiles * kTokens;
    return {first_token, min(kTokens, M - first_token), down * groups + min(down, larger),
            groups + (down < larger)};
  }

  __device__ int first_step(int rank) const { return rank * steps + min(rank, longer); }
};

// TMA is slow to fill rows that lie outside an array, so the last tokens have a box of their size.
struct Maps {
  TensorMap W, x, last_x, y;
};

// Starts a stage's copies of weights, and announces those of x too.
__device__ void load_weights(Shared& shared, const TensorMap& W, const Tile& tile, int step,
                             int slot) {
  auto& weights = shared.stages[slot].weights;
  const int warps = tile.groups * kGroupWarps;
  shared.full[slot].arrive_expecting(warps * sizeof(weights[0]) + tile.tokens * kDepth * kRowBytes);
#pragma unroll 1
  for (int warp = 0; warp < warps; warp += kGroupWarps) {
    const int band = tile.first_group * kGroupWarps + warp;
    tma_load(weights[warp], W, band, step * kDepth, 0, shared.full[slot]);
  }
}

// The weights of the very first stage are on their way already.
__device__ void produce(Shared& shared, const Schedule& schedule, const Maps& maps, int begin,
                        int end) {
  RingPosition<kStages> ring;
  wait_for_previous_kernel();
  for (int index = __clusterIdx().x; index < schedule.tiles; index += gridDim.x) {
    const Tile tile = schedule.tile(index);
    const TensorMap& x = tile.tokens == kTokens ? maps.x : maps.last_x;
#pragma unroll 1
    for (int step = begin; step < end; ++step, ring.advance()) {
      if (step > begin || index != __clusterIdx().x) {
        shared.empty[ring.slot].wait(ring.phase ^ 1);
        load_weights(shared, maps.W, tile, step, ring.slot);
      }
      for (int t = 0; t < kDepth; ++t) {
        tma_load(&shared.stages[ring.slot].x[t], x, 0, tile.first_token,
                 (step * kDepth + t) * kPackedK, shared.full[ring.slot]);
      }
    }
  }
}

// acc += a warp's 16 rows times x. Two slices are decoded while the wgmmas of the last two run.
__device__ void multiply(Accumulators& acc, Shared& shared, RingPosition<kStages>& ring, int steps,
                         int warp) {
  const int lane = lane_index();
  const uint64_t descriptor = wgmma_descriptor(shared_address(shared.stages[0].x), 0);
  int step = 0, previous = 0;
  do {
    const Stage& stage = shared.stages[ring.slot];
    shared.full[ring.slot].wait(ring.phase);
    Weights weights[kDepth];
    for (int t = 0; t < kDepth; ++t) weights[t] = Weights::of(stage.weights[warp][t], lane);
    // Only a descriptor's lower word changes, and 32-bit sums take fewer instructions.
    const uint32_t x = uint32_t(descriptor) + ring.slot * uint32_t{sizeof(Stage) / kChunkBytes};
#pragma unroll
    for (int first = 0; first < kDepth * kTileSlices; first += 2) {
      const int t = first / kTileSlices, slice = first % kTileSlices;
      uint32_t a[2][4];
      for (int i = 0; i < 8; ++i) {
        a[i / 4][i % 4] = bit_cast<uint32_t>(scaled_pair(weights[t], slice + i / 4, i % 4));
      }
      wgmma_begin();
#pragma unroll
      for (int s = 0; s < 2; ++s) {
        const uint32_t b = x + t * kTokens * kRowChunks + 2 * (slice + s);
        wgmma_from_registers<Element>(acc, a[s], descriptor >> 32 << 32 | b);
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (first == 0 && step > 0 && lane == 0) shared.empty[previous].arrive();
    }
    previous = ring.slot;
    ring.advance();
  } while (++step < steps);
  wgmma_finish(acc);
  if (lane == 0) shared.empty[previous].arrive();
}

// A warp that has no rows in a tile still passes its stages on.
__device__ void skip(Shared& shared, RingPosition<kStages>& ring, int steps) {
  for (int step = 0; step < steps; ++step, ring.advance()) {
    shared.full[ring.slot].wait(ring.phase);
    __syncwarp();
    if (lane_index() == 0) shared.empty[ring.slot].arrive();
  }
}

// The accumulators are y transposed. They leave as they would through a TransposingOutbox, but in
// smaller boxes, so that the ring has more room. TMA trims them at y's edges.
__device__ void send(const Accumulators& acc, Shared& shared, const Tile& tile, const TensorMap& y,
                     int warp) {
  const int group = warp / kGroupWarps, top = (tile.first_group + group) * kWgmmaM;
  const bool sends = threadIdx.x % kWarpgroupSize == 0;
#pragma unroll
  for (int first = 0; first < kTokens; first += kBoxTokens) {
    if (first >= tile.tokens) break;
    auto& box = shared.outboxes[group][first / kBoxTokens % 2];
#pragma unroll
    for (int token = 0; token < kBoxTokens; token += 16) {
      store_transposed<Element>(box, token, acc, (first + token) / 8, warp % kGroupWarps);
    }
    fence_for_tma();
    if (sends) tma_store_wait<0>();  // the other box is then free
    sync_threads(2 + group, kWarpgroupSize);
    if (sends) tma_store(&box, y, 0, tile.first_token + first, top);
  }
  if (sends) tma_store_wait<0>();
  sync_threads(2 + group, kWarpgroupSize);
}

// The blocks of a cluster leave their partial sums in the ring's place, and share the adding.
__device__ void add_and_store(const Accumulators& acc, Shared& shared, const Tile& tile,
                              const Schedule& schedule, Element* y, int warp) {
  const int lane = lane_index(), group = warp / kGroupWarps, split = schedule.split;
  auto& partial = shared.partial[group];
  sync_threads(1, tile.groups * kWarpgroupSize);
  partial.put(acc, warp % kGroupWarps * kPackedRows);
  cluster_sync_memory();

  // Eight threads take a token, and each of them four rows in both halves of the group.
  const int row = lane % 8 * 4, top = (tile.first_group + group) * kWgmmaM + row;
  const int first = threadIdx.x % kWarpgroupSize / 8 * split + __clusterRelativeBlockIdx().x;
  for (int token = first; token < tile.tokens; token += kWarpgroupSize / 8 * split) {
    FourSums totals[2] = {};
    partial.add_over_blocks(totals, token, row, split);
    Element* out = y + static_cast<size_t>(tile.first_token + token) * schedule.y_stride + top;
    for (int half = 0; half < 2 && top + 32 * half < schedule.N; ++half) {
      const FourSums& sums = totals[half];
      store_vector<4, Element>(out + 32 * half, {sums[0], sums[1], sums[2], sums[3]});
    }
  }
  cluster_sync();  // a block may not leave while another reads its partial sums
}

// N is a multiple of 8. With a split, the grid has a cluster for every tile.
extern "C" __global__ void __launch_bounds__(kThreads, 1)
    w4a16_persistent(const __grid_constant__ Schedule schedule, const Element* bias, Element* y,
                     const __grid_constant__ Maps maps) {
  Shared& shared = dynamic_shared<Shared>();
  const int warp = warp_index(), lane = lane_index(), group = warp / kGroupWarps;
  const int rank = __clusterRelativeBlockIdx().x;
  const int begin = schedule.first_step(rank), end = schedule.first_step(rank + 1);
  const Tile first = schedule.tile(__clusterIdx().x);  // no later tile has more groups

  if (threadIdx.x == kConsumers) {
    prefetch(maps.W);
    for (Mbarrier& barrier : shared.full) barrier.init(1);
    for (Mbarrier& barrier : shared.empty) barrier.init(first.groups * kGroupWarps);
    publish_mbarriers();
    // The weights are nobody's result. With more than one stage of them, x would queue behind.
    load_weights(shared, maps.W, first, begin, 0);
  } else if (threadIdx.x == kConsumers + kWarpSize) {
    prefetch(first.tokens == kTokens ? maps.x : maps.last_x);
    prefetch(maps.y);
  } else if (group < kGroups) {
    // wgmma also reads the rows of x that the last tokens' box leaves out.
    const int last_tokens = schedule.M - (schedule.token_tiles - 1) * kTokens;
    if (last_tokens < kTokens) {
#pragma unroll 1
      for (int t = warp; t < kStages * kDepth; t += kGroups * kGroupWarps) {
        clear_from<kWarpSize>(shared.stages[t / kDepth].x[t % kDepth], last_tokens, lane);
      }
      fence_for_tma();
    }
    fill_table<Weights>();
  }
  __syncthreads();
  let_next_kernel_start();

  if (group == kGroups) {
    give_up_registers<kProducerRegisters>();
    if (threadIdx.x == kConsumers) produce(shared, schedule, maps, begin, end);
  } else {
    claim_registers<kConsumerRegisters>();
    if (group >= first.groups) return;
    wait_for_previous_kernel();  // before reading the bias or writing y
    RingPosition<kStages> ring;
    for (int index = __clusterIdx().x; index < schedule.tiles; index += gridDim.x) {
      const Tile tile = schedule.tile(index);
      if (group >= tile.groups) {
        skip(shared, ring, end - begin);
        continue;
      }
      Accumulators acc;
      for (int lower = 0; lower < 2; ++lower) {
        const int row = tile.first_group * kWgmmaM + warp * kPackedRows + lane / 4 + 8 * lower;
        const float start = bias && rank == 0 && row < schedule.N ? float(bias[row]) : 0;
#pragma unroll
        for (int i = 0; i < kTokens / 4; ++i) acc[i / 2][2 * lower + i % 2] = start;
      }
      multiply(acc, shared, ring, end - begin, warp);
      if (schedule.split > 1) {
        add_and_store(acc, shared, tile, schedule, y, warp);
      } else {
        send(acc, shared, tile, maps.y, warp);
      }
    }
  }
}
