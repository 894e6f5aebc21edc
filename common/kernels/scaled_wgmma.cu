// quantized_gemm for many 16-bit tokens on Hopper: narrow weights are widened in registers.
//
// It is w4a16_wgmma for the weights of quant/narrow.cuh, which lie row by row and not in tiles.
// They are whole numbers, so wgmma gets them exactly, and both scales wait for the end.

#include "gemm/cluster_sum.cuh"
#include "gemm/consumers.cuh"
#include "gemm/edge_rows.cuh"
#include "gemm/epilogue.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"
#include "quant/narrow.cuh"

#ifndef TOKENS  // the library picks these to suit the shape
#define TOKENS 256
#define ROWS 128
#define SPLIT 1
#endif

constexpr int kTokens = TOKENS, kRows = ROWS;
constexpr int kSplit = SPLIT;                        // blocks that divide K
constexpr int kStepK = kRowBytes / sizeof(Element);  // in one stage
constexpr int kWeightBytes = kStepK * BITS / 8;      // of one row in a stage
constexpr int kChunks = kWeightBytes / kChunkBytes;
constexpr int kConsumerWarps = kRows / 16, kConsumers = kConsumerWarps * kWarpSize;

// The consumers need the producer's registers, which only a whole warpgroup can give up.
constexpr int kThreads = kConsumers + kWarpgroupSize;
constexpr int kProducerRegisters = 32;
constexpr int kConsumerRegisters = consumer_registers(kConsumers, kProducerRegisters);

struct Stage {
  SwizzledTile<kTokens> x;
  uint4 weights[kRows][kChunks];

  // The weights have the swizzle of 64 or 32 bytes, which counts lines of 128 bytes and not rows.
  __device__ uint4 chunk(int row, int index) const {
    return weights[row][index ^ (row * kChunks / kRowChunks % kChunks)];
  }
};

constexpr int kStages = 224 * 1024 / sizeof(Stage);  // as many as fit

struct Shared {
  union {
    Stage stages[kStages];
    ClusterSum<kTokens, kRows> partial;
  };
  float token_scales[kTokens];
  Mbarrier full[kStages], empty[kStages];
};

// The block's place: its rows of W, its tokens, and its steps along K.
struct Part {
  int top, first_token, tokens, first_step, steps;
};

__device__ void produce(Shared& shared, const Part& part, const TensorMap& x, const TensorMap& W) {
  RingPosition<kStages> ring;
  for (int step = part.first_step; step < part.first_step + part.steps; ++step, ring.advance()) {
    shared.empty[ring.slot].wait(ring.phase ^ 1);
    Stage& stage = shared.stages[ring.slot];
    Mbarrier& full = shared.full[ring.slot];
    full.arrive_expecting(part.tokens * kRowBytes + sizeof(stage.weights));
    tma_load(stage.weights, W, 0, part.top, step * kWeightBytes, full);
    tma_load(&stage.x, x, 0, part.first_token, step * kStepK, full);
  }
}

// Two magic numbers with these bits of `both` in their fractions, by one instruction.
template <uint32_t kBits>
__device__ Pair magic_plus(uint32_t both) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(both) : "n"(kBits), "n"(PairOf<Element>::kMagic));
  return bit_cast<Pair>(both);
}

// Of the chunk's run of eight weights with this number, the two that this lane gives to wgmma.
__device__ uint32_t own_pair(const uint4& chunk, int run, int lane) {
  const uint32_t* words = &chunk.x;
  if constexpr (BITS == 8) {
    // An int8 is its low seven bits, less its top one. bfloat16 has no room for all eight at once.
    const uint32_t both = permute(words[2 * run], words[2 * run + 1], 0x100 + lane % 4 * 0x202);
    return bit_cast<uint32_t>(magic_plus<0x007f007f>(both) - magic_plus<0x00800080>(both));
  } else {
    const uint32_t both = permute(words[run] >> lane % 4 / 2 * 4, 0, 0x100 + lane % 2 * 0x202);
    const Pair zero = bit_cast<Pair>(PairOf<Element>::kMagic | 0x00080008);
    return bit_cast<uint32_t>(magic_plus<0x000f000f>(both) - zero);
  }
}

// 32 of K are widened while the wgmmas of the 32 before them run.
__device__ void consume(Shared& shared, int steps, int warp, float (&acc)[kTokens / 8][4]) {
  constexpr int kRuns = kStepK / 8 / kChunks;  // in a chunk
  const int lane = lane_index(), row = 16 * warp + lane / 4;
  RingPosition<kStages> ring;
  // If a path could skip the loop and reach wgmma_finish, the compiler would wait after each wgmma.
  if (steps == 0) return;
  int previous = 0;
  for (int step = 0; step < steps; ++step, ring.advance()) {
    const Stage& stage = shared.stages[ring.slot];
    shared.full[ring.slot].wait(ring.phase);
    const uint64_t descriptor = wgmma_descriptor(shared_address(&stage.x), 0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t a[2][4];  // odd registers are of the lower row
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int run = 4 * half + i / 2;
        a[i / 4][i % 4] = own_pair(stage.chunk(row + i % 2 * 8, run / kRuns), run % kRuns, lane);
      }
      wgmma_begin();
      wgmma_from_registers<Element>(acc, a[0], descriptor + 4 * half);
      wgmma_from_registers<Element>(acc, a[1], descriptor + 4 * half + 2);
      wgmma_commit();
      wgmma_wait<1>();
      if (half == 0 && step > 0 && lane == 0) shared.empty[previous].arrive();
    }
    previous = ring.slot;
  }
  wgmma_finish(acc);
}

// Each block of the cluster adds up a share of the tile, scales it and writes it. A thread keeps
// the same four rows of W for all of its tokens.
__device__ void add_and_store(const Shared& shared, const Part& part, const Scales& scales,
                              Output* y, int N) {
  constexpr int kAcross = kRows / 4, kDown = kConsumers / kAcross;
  const int row = threadIdx.x % kAcross * 4, left = N - part.top - row;
  float row_scales[4];
  for (int j = 0; j < 4; ++j) row_scales[j] = scales.cols[part.top + row + j];

  for (int token = blockIdx.z * kDown + threadIdx.x / kAcross; token < part.tokens;
       token += kSplit * kDown) {
    FourSums total = {};
    for (int rank = 0; rank < kSplit; ++rank) {
      shared.partial.add_to<kSplit>(total, token, row, rank);
    }
    for (int j = 0; j < 4; ++j) total[j] = total[j] * shared.token_scales[token] * row_scales[j];
    Output* out = y + static_cast<size_t>(part.first_token + token) * N + part.top + row;
    store_four(out, total, N, left);
  }
}

// y starts on a 16-byte boundary.
extern "C" __global__ void __launch_bounds__(kThreads, 1) __cluster_dims__(1, 1, kSplit)
    scaled_wgmma(const __grid_constant__ TensorMap whole_x,
                 const __grid_constant__ TensorMap last_x, const __grid_constant__ TensorMap W,
                 Output* y, int M, int N, int K, Scales scales) {
  Shared& shared = dynamic_shared<Shared>();
  const int warp = warp_index(), rank = blockIdx.z;
  const int steps = ceil_div(K, kStepK), first_step = rank * steps / kSplit;
  const int first_token = blockIdx.y * kTokens;
  const Part part{int(blockIdx.x) * kRows, first_token, min(kTokens, M - first_token), first_step,
                  (rank + 1) * steps / kSplit - first_step};

  // TMA is slow to fill rows that lie outside an array, so the last tokens have a box of their
  // size. wgmma also reads the rows that this leaves out.
  const TensorMap& x = part.tokens == kTokens ? whole_x : last_x;
  if (part.tokens < kTokens) {
    for (Stage& stage : shared.stages) clear_from<kThreads>(stage.x, part.tokens);
    fence_for_tma();
  }

  if (threadIdx.x == 0) {
    prefetch(x);
    prefetch(W);
    for (Mbarrier& barrier : shared.full) barrier.init(1);
    for (Mbarrier& barrier : shared.empty) barrier.init(kConsumerWarps);
    publish_mbarriers();
  }
  __syncthreads();
  let_next_kernel_start();
  wait_for_previous_kernel();  // which may have written the weights too

  if (warp >= kConsumerWarps) {
    give_up_registers<kProducerRegisters>();
    if (threadIdx.x == kConsumers) produce(shared, part, x, W);
  } else {
    claim_registers<kConsumerRegisters>();
    static_assert(kTokens <= kConsumers, "a thread loads one token's scale");
    if (threadIdx.x < kTokens) {
      shared.token_scales[threadIdx.x] = scales.rows[part.first_token + threadIdx.x];
    }
    float acc[kTokens / 8][4] = {};
    consume(shared, part.steps, warp, acc);

    // The accumulators are y transposed. They turn round in shared memory, in the ring's place.
    sync_threads(1, kConsumers);
    shared.partial.put(acc, 16 * warp);
    if (kSplit > 1) {
      cluster_sync_memory();
    } else {
      sync_threads(1, kConsumers);
    }
    add_and_store(shared, part, scales, y, N);
    if (kSplit > 1) cluster_sync();  // a block may not leave while another reads its partial sums
  }
}
