// FlashAttention: one pass over the keys, and no score ever leaves the registers.
//
// attention_tiled needs two passes, because a weight depends on the largest score of all. Here it
// is taken against the largest so far. When a larger one turns up, the sums so far are shrunk.

#include "attention/float_tile.cuh"
#include "base/reduce.cuh"

struct Shared {
  FloatTile<kQueries> q;
  FloatTile<kKeys> kv;  // keys and values in turn
};

extern "C" __global__ void __launch_bounds__(kThreads) attention_flash(Attention a) {
  Shared& shared = dynamic_shared<Shared>();
  const Place place = a.query_tiles(kQueries)[blockIdx.x];
  const Head head = a.head(place.batch, place.head);
  if (place.first >= head.q.count) return;
  const int top = place.first + threadIdx.x / kWarpSize * kWarpQueries, lane = lane_index();
  const int keys =
      head.visible(place.first + kQueries - 1);  // that any of the block's queries sees

  float largest[kWarpQueries], total[kWarpQueries] = {}, sums[kWarpQueries][kLaneDims] = {};
  for (float& value : largest) value = -kInfinity;
  shared.q.load(head.q, place.first);
  for (int first = 0; first < keys; first += kKeys) {
    shared.kv.load(head.k, first);
    __syncthreads();
    float dots[kWarpQueries], weights[kWarpQueries];
    dot_rows(dots, shared.q, shared.kv);
    __syncthreads();

    shared.kv.load(head.v, first);
#pragma unroll
    for (int r = 0; r < kWarpQueries; ++r) {
      const float score = first + lane < head.visible(top + r) ? dots[r] * a.scale : -kInfinity;
      const float before = largest[r];
      largest[r] = fmaxf(before, warp_max(score));
      const float base = largest[r] == -kInfinity ? 0 : largest[r];  // no key seen yet
      const float shrink = expf(before - base);
      weights[r] = expf(score - base);
      total[r] = total[r] * shrink + weights[r];
      for (float& sum : sums[r]) sum *= shrink;
    }
    __syncthreads();
    add_rows(sums, weights, shared.kv);
    __syncthreads();
  }

#pragma unroll
  for (int r = 0; r < kWarpQueries; ++r)
    finish_row(a, head, top + r, sums[r], largest[r], total[r]);
}
