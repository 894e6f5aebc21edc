// Attention's shared memory on Hopper, and the producer that fills it.

#pragma once

#include <attention/head_boxes.cuh>

struct AttentionMaps {
  TensorMap q, k, v;
};

// A tile of queries, as the producer describes it to the consumers. With no steps, it is the end.
struct Work {
  Head head;
  int first, steps;
};

// Keys and values have barriers of their own, because they are needed at different times.
template <int kQueries, int kKeys, int kQueryStages>
struct AttentionRing {
  static constexpr int kStages = 2;

  HeadTile<kQueries> q[kQueryStages];
  HeadTile<kKeys> k[kStages], v[kStages];
  Work works[4];  // which are needed for a while after their queries
  Mbarrier q_full[kQueryStages], k_full[kStages], v_full[kStages], v_landed;
  Mbarrier q_empty[kQueryStages], k_empty[kStages], v_empty[kStages];

  __device__ void init(int consumer_warps) {
    v_landed.init(1);
    for (int slot = 0; slot < kStages; ++slot) {
      k_full[slot].init(1);
      k_empty[slot].init(consumer_warps);
      v_full[slot].init(1);
      v_empty[slot].init(consumer_warps);
      if (slot < kQueryStages) {
        q_full[slot].init(1);
        q_empty[slot].init(consumer_warps);
      }
    }
    publish_mbarriers();
  }

  // For a consumer: waits for the block's tile of queries number `index`.
  __device__ const Work& await(uint32_t index) {
    q_full[index % kQueryStages].wait(index / kQueryStages % 2);
    return works[index % 4];
  }
};

// By a consumer warp that is done with a tile.
__device__ inline void release(Mbarrier& empty) {
  if (lane_index() == 0) empty.arrive();
}

// One warp, whose first lane gives the orders. Q, K and V each have such a warp of their own, so
// that none of them waits for another's stage.
template <int kQueries, int kKeys, int kQueryStages>
struct Producer {
  enum { kQ, kK, kV, kOperands };

  int operand;  // which of those this warp brings
  AttentionRing<kQueries, kKeys, kQueryStages>& shared;
  const AttentionMaps& maps;
  const Attention& a;
  RingPosition<2> ring = {};
  uint32_t index = 0, landed_phase = 0;

  // A tile of queries, with the keys and values that it sees. If it sees none, with the first.
  __device__ void bring(const Place& place) {
    const Head head = a.head(place);
    if (place.first >= head.q.count) return;
    const int steps = max(ceil_div(head.visible(place.first + kQueries - 1), kKeys), 1);
    if (operand == kQ) {
      bring_queries(place, {head, place.first, steps});
    } else {
      bring_keys_or_values(place, head, steps);
    }
  }

  __device__ void bring_queries(const Place& place, const Work& work) {
    const bool leader = lane_index() == 0;
    const int batch = a.queries.starts ? 0 : place.batch;
    const int top = a.queries[place.batch].first + place.first;
    const int slot = announce(work);
    if (leader) tma_load_rows(shared.q[slot], maps.q, batch, place.head, top, shared.q_full[slot]);
    __syncwarp();  // no lane may fall a phase behind the barriers
  }

  __device__ void bring_keys_or_values(const Place& place, const Head& head, int steps) {
    const bool values = operand == kV;
    const TensorMap& map = values ? maps.v : maps.k;
    const Span keys = a.keys[place.batch];
    const int kv_head = place.head / a.group;
    for (int step = 0; step < steps; ++step, ring.advance()) {
      const int slot = ring.slot, own = head.k.count - step * kKeys;
      const bool ragged = values && own < kKeys && keys.first + keys.count < a.keys.rows;
      HeadTile<kKeys>& tile = (values ? shared.v : shared.k)[slot];
      Mbarrier& landed = ragged ? shared.v_landed : (values ? shared.v_full : shared.k_full)[slot];
      (values ? shared.v_empty : shared.k_empty)[slot].wait(ring.phase ^ 1);
#if PAGE
      tma_load_pages(tile, map, head.k, kv_head, step * kKeys, landed);
#else
      const int batch = a.keys.starts ? 0 : place.batch;
      const int first = keys.first + head.skipped + step * kKeys;
      if (lane_index() == 0) tma_load_rows(tile, map, batch, kv_head, first, landed);
#endif
      if (ragged) clear_values(slot, own);
      __syncwarp();
    }
  }

  // Waits for room for the next tile of queries, and describes it. Gives its stage.
  __device__ int announce(const Work& work) {
    const int slot = index % kQueryStages;
    shared.q_empty[slot].wait(index / kQueryStages % 2 ^ 1);
    if (lane_index() == 0) shared.works[index % 4] = work;
    ++index;
    return slot;
  }

  // Tells the consumers that there is no more.
  __device__ void finish() {
    if (operand != kQ) return;
    const int slot = announce({});
    if (lane_index() == 0) shared.q_full[slot].arrive();
  }

  // TMA pads only at an array's end. Where a sequence ends before that, anything may follow, and
  // even a probability of 0 would let a NaN in.
  __device__ void clear_values(int slot, int from_row) {
    shared.v_landed.wait(landed_phase);
    landed_phase ^= 1;
#pragma unroll 1
    for (int i = from_row * kDimChunks + lane_index(); i < kKeys * kDimChunks; i += kWarpSize) {
      shared.v[slot].at(i / kDimChunks, i % kDimChunks) = {};
    }
    fence_for_tma();
    __syncwarp();
    if (lane_index() == 0) shared.v_full[slot].arrive();
  }
};
