// The GEMM that the library runs on Hopper, for 16-bit floats and int8 of any shape.
//
// It is gemm_stream_k with more choices: which operand is wgmma's M, which blocks of a cluster
// share a tile, and whether the cluster divides K instead. Only the tile's size is compiled in, and
// the launch brings the rest as a plan, so a few variants serve every shape.

#include "gemm/cluster_sum.cuh"
#include "gemm/consumers.cuh"
#include "gemm/edge_rows.cuh"
#include "gemm/gemm_plan.cuh"
#include "gemm/transposing_outbox.cuh"

#ifndef TILE_M  // the library picks these to suit the shape
#define TILE_M 128
#define TILE_N 256
#define BLOCKS 1
#endif

constexpr int kTileM = TILE_M, kTileN = TILE_N;
constexpr int kBlocks = BLOCKS;  // that fit an SM. With two, the next kernel can set up beside this
// Four warpgroups would lack registers, so in the tallest tiles each warp has two strips.
constexpr int kStrips = kTileM == 256 ? 2 : 1;
constexpr int kGroups = kTileM / kWgmmaM / kStrips, kConsumerWarps = 4 * kGroups;
constexpr int kConsumers = kConsumerWarps * kWarpSize;
// Two more warps are the producers. Only four together can give their registers to the others.
constexpr bool kReallocateRegisters = kTileM * kTileN > 128 * 128;
constexpr int kThreads = kConsumers + (kReallocateRegisters ? 4 : 2) * kWarpSize;
constexpr int kProducerRegisters = 40;
constexpr int kConsumerRegisters = consumer_registers(kConsumers, kProducerRegisters);
constexpr int kEarlySteps = 4;  // that L2 fetches while the kernel before finishes

using Tiles = Stage<kTileM, kTileN>;
using TileA = decltype(Tiles::a);
using TileB = decltype(Tiles::b);
using Strip = Sum[kTileN / 8][4];
using Outputs = OutputBoxes[kConsumerWarps];
using Block = BlockPlace<kTileM, kTileN>;
// Unless it has scales, the kernel ends with a Fused, which may do no more than a Blend.
constexpr bool kFused = kSameType<Epilogue, Blend> || kSameType<Epilogue, Fused>;
using Ending = Either<kFused, Fused, Epilogue>;

// A block with only one piece has no use for its ring in the epilogue, so the ring can be longer.
constexpr int kRoom = (228 / kBlocks - 2) * 1024;
constexpr int kMostStages = kRoom / sizeof(Tiles);
constexpr int kFewestStages = (kRoom - sizeof(Outputs)) / sizeof(Tiles);

struct Shared {
  union {
    Tiles stages[kMostStages];
    struct {
      Tiles shorter_ring[kFewestStages];
      Outputs outputs;
    };
    ClusterSum<kTileN, kTileM> cluster_sum;
  };
  Mbarrier full[kMostStages], empty[kMostStages];
};

// As RingPosition, for the ring that the plan allows.
struct Ring {
  int stages, slot = 0;
  uint32_t phase = 0;

  __device__ explicit Ring(const GemmPlan& plan)
      : stages(plan.one_piece ? kMostStages : kFewestStages) {}

  __device__ void advance() {
    if (++slot == stages) {
      slot = 0;
      phase ^= 1;
    }
  }
};

// True for one lane. Unlike `lane == 0`, it tells the compiler that no other lane goes along.
__device__ bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }"
               : "=r"(elected));
  return elected;
}

// After this the mbarriers are ready, in all the blocks that load for each other. The producers
// come here as late as they can: until their first load, the whole SM waits for them.
__device__ void wait_for_barriers(const Block& block) {
  sync_threads(5, kConsumers + 2 * kWarpSize);
  if (block.blocks > 1) cluster_sync();
}

// By one thread. Each operand has its own, since one could not issue a small tile's loads in time.
template <typename Tile>
__device__ void produce(Shared& shared, const Block& block, const OperandMaps& maps, bool is_a,
                        Tile Tiles::* operand) {
  const OperandStream& stream = is_a ? block.plan.a : block.plan.b;
  const int own = is_a ? block.across : block.down;
  const uint16_t ranks = is_a ? block.same_row() : block.same_column();
  prefetch(maps.usual);
  Ring ring(block.plan);
  bool started = false;
  block.for_each_piece([&](Piece piece, TileCorner corner) {
    const TileLoads<Tile> loads(stream, maps, corner.batch, is_a ? corner.row : corner.col, own,
                                ranks);
    if (!started) {  // a plan gives every block at least one piece
      if (loads.boxes > 0) prefetch(*loads.map);
      const int end = min(piece.end, piece.begin + kEarlySteps);
      for (int step = piece.begin; stream.read_once && step < end; ++step) loads.prefetch(step);
      wait_for_barriers(block);
      wait_for_previous_kernel();
      started = true;
    }
#pragma unroll 1
    for (int step = piece.begin; step < piece.end; ++step, ring.advance()) {
      shared.empty[ring.slot].wait(ring.phase ^ 1);
      loads.load(shared.stages[ring.slot].*operand, step, shared.full[ring.slot]);
    }
  });
  let_next_kernel_start();  // any earlier, its first loads would compete with ours

  // The block may not leave while another block's release is still on its way to these barriers.
  for (int i = 0; block.blocks > 1 && i < ring.stages; ++i, ring.advance()) {
    shared.empty[ring.slot].wait(ring.phase ^ 1);
  }
}

__device__ void consumers_sync() { sync_threads(4, kConsumers); }

// The rows that TMA leaves out reach no result. Still, wgmma is not to read what nobody has
// written, so a tile at an edge clears them in the stages that it is the first to use.
__device__ void clear_edges(Shared& shared, const GemmPlan& plan, TileCorner corner, int from_slot,
                            int to_slot) {
  const int a_rows = filled_rows<TileA>(plan.a, corner.row);
  const int b_rows = filled_rows<TileB>(plan.b, corner.col);
  if (from_slot == to_slot || (a_rows + b_rows) * kRowBytes == sizeof(Tiles)) return;
#pragma unroll 1
  for (int slot = from_slot; slot < to_slot; ++slot) {
    clear_from<kConsumers>(shared.stages[slot].a, a_rows);
    clear_from<kConsumers>(shared.stages[slot].b, b_rows);
  }
  fence_for_tma();
  consumers_sync();
}

// acc = A B, over one piece.
__device__ void multiply(Shared& shared, const Block& block, Ring& ring, Piece piece,
                         Strip (&acc)[kStrips]) {
  const int warp = warp_index(), lane = lane_index();
  // A stage is released in every block of the worker. Those are a power of two, and their ranks
  // differ from this one's in the low bits alone. A worker of one block releases only its own.
  const auto release = [&](int slot) {
    if (lane < block.blocks) shared.empty[slot].arrive_in_block(blockIdx.x ^ lane);
  };
  int previous = 0;
  for (int step = piece.begin; step < piece.end; ++step, ring.advance()) {
    shared.full[ring.slot].wait(ring.phase);
#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
      shared.stages[ring.slot].multiply(acc[s], s * kGroups + warp / 4, step > piece.begin);
    }
    wgmma_wait<kStrips>();  // each strip's product is a group, so the step before has finished
    if (step > piece.begin) release(previous);
    previous = ring.slot;
  }
  for (Strip& strip : acc) wgmma_finish(strip);
  release(previous);
}

// As Fused::apply. If the strip is part of Cᵀ, then beta is 0 and the bias is at most a vector.
__device__ Strip& apply(const Fused& epilogue, Strip& acc, const Matrix<Output>& C, bool swapped,
                        int batch, int top, int left) {
  epilogue.blend.apply(acc, C, batch, top, left);
  if constexpr (Fused::kHasBias) {
    if (swapped && !(BIAS_BY_ROW && BIAS_BY_COLUMN)) {
      for_each_pair(acc, [&](int row, int col, Sum& x, Sum& y) {
        x += epilogue.bias.at(C, batch, left + col, top + row);
        y += epilogue.bias.at(C, batch, left + col + 1, top + row);
      });
    } else {
      epilogue.bias.add(acc, C, batch, top, left);
    }
  }
  for_each_pair(acc, [](int, int, Sum& x, Sum& y) {
    x = activation::ACTIVATION(x);
    y = activation::ACTIVATION(y);
  });
  return acc;
}

// An epilogue with scales, whose operands are never swapped.
template <typename Scaling>
__device__ auto& apply(const Scaling& epilogue, Strip& acc, const Matrix<Output>& C, bool,
                       int batch, int top, int left) {
  return epilogue.apply(acc, C, batch, top, left);
}

template <typename Last>  // which is Ending. Only a template can leave out what does not suit it
__device__ void consume(Shared& shared, const Block& block, const Matrix<Output>& C,
                        const TensorMap& c_map, const Last& epilogue) {
  const GemmPlan& plan = block.plan;
  const int warp = warp_index();
  Outbox outbox{shared.outputs[warp]};
  TransposingOutbox transposing{&shared.outputs[warp / 4 * 4], warp};

  // Ends a piece for one of the tile's strips. A plan gets here with swapped operands only if all
  // its types have 16 bits, and without them only if its tile is as wide as an outbox.
  const auto finish = [&](Piece piece, TileCorner corner, Strip& acc, int strip) {
    const auto strip_in = [&](int worker) {
      return (worker * gridDim.x + blockIdx.x) * (kTileM / 16) + strip;
    };
    if (piece.end < plan.stream.steps) return plan.stream.hand_over(acc, strip_in(block.worker));
    if (piece.begin > 0) {
      for (int worker = block.worker - 1; plan.stream.has_piece(worker, piece.tile); --worker) {
        plan.stream.take_over(acc, strip_in(worker));
      }
    }

    // Epilogue, unless the whole warpgroup is beyond an edge.
    const auto [batch, tile_row, col] = corner;
    if (tile_row + strip / 4 * kWgmmaM >= plan.a.extent || col >= plan.b.extent) return;
    const int row = tile_row + 16 * strip;
    auto& results = apply(epilogue, acc, C, plan.swapped, batch, row, col);
    if constexpr (sizeof(Element) == 2 && sizeof(Output) == 2) {
      if (plan.swapped) return transposing.send(results, c_map, batch, col, row);
    }
    if constexpr (kTileN >= 64) outbox.send(results, c_map, batch, row, col);
  };

  Ring ring(plan);
  int used_slots = 0;
  block.for_each_piece([&](Piece piece, TileCorner corner) {
    const int used_after = min(used_slots + piece.end - piece.begin, ring.stages);
    clear_edges(shared, plan, corner, used_slots, used_after);
    used_slots = used_after;

    wait_for_previous_kernel();
    Strip acc[kStrips] = {};
    multiply(shared, block, ring, piece, acc);
    if (plan.one_piece) consumers_sync();  // the epilogue may now write over the stages

    if constexpr (kSameType<Last, Fused> && kStrips == 1) {  // the others' plans have one part
      if (plan.parts > 1) {
        const auto [batch, row, col] = corner;
        return shared.cluster_sum.add_and_store(acc[0], plan.parts, C, batch, col, row, epilogue);
      }
    }
#pragma unroll
    for (int s = 0; s < kStrips; ++s) finish(piece, corner, acc[s], s * kConsumerWarps + warp);
  });
  outbox.drain();
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocks)
    gemm_any_shape(const __grid_constant__ GemmPlan plan, Matrix<Output> C, Ending epilogue,
                   const __grid_constant__ GemmMaps maps) {
  Shared& shared = dynamic_shared<Shared>();
  const Block block(plan);
  const int warp = warp_index();
  if (threadIdx.x == 0) {  // a thread for each would be slower: a warp's lanes must take turns
    for (Mbarrier& barrier : shared.full) barrier.init(2);
    for (Mbarrier& barrier : shared.empty) barrier.init(block.blocks * kConsumerWarps);
    publish_mbarriers();
  }

  if (warp >= kConsumerWarps) {
    if constexpr (kReallocateRegisters) give_up_registers<kProducerRegisters>();
    if (warp > kConsumerWarps + 1 || !elect_one()) return;
    if (warp == kConsumerWarps) {
      produce(shared, block, maps.a, true, &Tiles::a);
    } else {
      produce(shared, block, maps.b, false, &Tiles::b);
    }
  } else {
    if (threadIdx.x == kWarpSize) prefetch(maps.c);
    wait_for_barriers(block);
    if constexpr (kReallocateRegisters) claim_registers<kConsumerRegisters>();
    consume(shared, block, C, maps.c, epilogue);
  }
}
