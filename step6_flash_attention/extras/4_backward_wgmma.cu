// backward_mma on Hopper: a producer and TMA bring the tiles, and two warpgroups use wgmma.
//
// TMA pads only at an array's end, so this takes no sequences that end before theirs does.

#include "attention/head_boxes.cuh"
#include "attention/strip_gradients.cuh"

constexpr int kOwn = 2 * kWgmmaM, kConsumerWarps = kOwn / 16, kThreads = 3 * kWarpgroupSize;
constexpr int kOthers = kForKeys && kDim > 64 ? 64 : 128;  // as many as the registers hold
constexpr int kStages = kOthers * kDim > 64 * 128 ? 2 : 3;
static_assert(kDim <= 128, "the sums of a larger head do not fit the registers");

struct Shared {
  HeadTile<kOwn> own[2];
  HeadTile<kOthers> other[kStages][2];
  __align__(16) QueryTerms terms[kStages][kForKeys ? kOthers : kOwn];
  Mbarrier own_full, full[kStages], empty[kStages];
};

// Of Q and dO, or of K and V.
struct SideMaps {
  TensorMap first, second;
};

// By one warp, whose lanes also bring the queries' terms.
__device__ void produce(Shared& shared, const Walk<kOwn, kOthers>& walk, const SideMaps& own,
                        const SideMaps& other) {
  const auto [batch, head, first] = walk.place;
  const int lane = lane_index();
  if (lane == 0 && walk.steps() > 0) {
    tma_load_rows(shared.own[0], own.first, batch, head, first, shared.own_full);
    tma_load_rows(shared.own[1], own.second, batch, head, first, shared.own_full);
  }
  RingPosition<kStages> ring;
  for (int step = 0; step < walk.steps(); ++step, ring.advance()) {
    const int member = walk.member(step), row = walk.first_other(step), slot = ring.slot;
    const int other_head = kForKeys ? walk.query_head(member) : head / walk.a.group;
    shared.empty[slot].wait(ring.phase ^ 1);
    if (lane == 0) {
      tma_load_rows(shared.other[slot][0], other.first, batch, other_head, row, shared.full[slot]);
      tma_load_rows(shared.other[slot][1], other.second, batch, other_head, row, shared.full[slot]);
    }
    if (kForKeys || step == 0) {
#pragma unroll
      for (int i = 0; i < (kForKeys ? kOthers : kOwn); i += kWarpSize) {
        shared.terms[slot][i + lane] = walk.terms(member, (kForKeys ? row : first) + i + lane);
      }
    }
    shared.full[slot].arrive();
  }
}

__device__ void consume(Shared& shared, const Walk<kOwn, kOthers>& walk) {
  const int warp = warp_index(), group_row = warp / 4 * kWgmmaM, top = walk.place.first + 16 * warp;
  Strip<kDim> first_acc = {}, second_acc = {};
  RingPosition<kStages> ring;
  if (walk.steps() > 0) shared.own_full.wait(0);
  for (int step = 0; step < walk.steps(); ++step, ring.advance()) {
    const auto& other = shared.other[ring.slot];
    const QueryTerms* terms = kForKeys ? shared.terms[ring.slot] : shared.terms[0] + 16 * warp;
    Strip<kOthers> p, d;
    RoundedStrip<kOthers> rounded_p, rounded_d;
    shared.full[ring.slot].wait(ring.phase);
    start_dot_rows(p, shared.own[0], group_row, other[0]);
    start_dot_rows(d, shared.own[1], group_row, other[1]);

    wgmma_finish<1>(p);
    to_probabilities(p, terms, walk, top, walk.first_other(step));
    wgmma_finish(d);
    to_score_gradients(d, p, terms);
    round_strip(rounded_d, d);
    if constexpr (kForKeys) round_strip(rounded_p, p);
    start_add_rows(first_acc, rounded_d, other[0]);
    if constexpr (kForKeys) {
      start_add_rows(second_acc, rounded_p, other[1]);
      wgmma_finish(second_acc);
    }
    wgmma_finish(first_acc);
    shared.empty[ring.slot].arrive();  // every lane, since each has read terms
  }

  store_strip(walk.first_result(), top, first_acc, {walk.a.scale, walk.a.scale});
  if (kForKeys) store_strip(walk.second_result(), top, second_acc, {1, 1});
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    backward_wgmma(const __grid_constant__ SideMaps own, const __grid_constant__ SideMaps other,
                   const __grid_constant__ Attention a, const __grid_constant__ Gradients g) {
  Shared& shared = dynamic_shared<Shared>();
  if (threadIdx.x == 0) {
    shared.own_full.init(2);
    for (Mbarrier& barrier : shared.full) barrier.init(2 + kWarpSize);  // tiles, and terms
    for (Mbarrier& barrier : shared.empty) barrier.init(kConsumerWarps * kWarpSize);
    publish_mbarriers();
  }
  __syncthreads();

  if (warp_index() >= kConsumerWarps) {
    give_up_registers<40>();
    if (warp_index() == kConsumerWarps) produce(shared, {a, g}, own, other);
  } else {
    claim_registers<232>();
    consume(shared, {a, g});
  }
}
