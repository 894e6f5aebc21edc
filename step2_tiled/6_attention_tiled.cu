// Tiled attention: a block's queries share each tile of keys, and each tile of values.
//
// attention_naive read all of K and V again for every query, and K with a row for each lane. Here
// they are read once for 32 queries, and coalesced. The scores still go through global memory.

#include "attention/float_tile.cuh"
#include "base/reduce.cuh"

struct Shared {
  FloatTile<kQueries> q;
  FloatTile<kKeys> kv;  // keys, and later values
};

extern "C" __global__ void __launch_bounds__(kThreads)
    attention_tiled(Attention a, float* all_scores) {
  Shared& shared = dynamic_shared<Shared>();
  const Place place = a.query_tiles(kQueries)[blockIdx.x];
  const Head head = a.head(place.batch, place.head);
  if (place.first >= head.q.count) return;
  const int top = place.first + threadIdx.x / kWarpSize * kWarpQueries, lane = lane_index();
  const int keys = head.visible(place.first + kQueries - 1);  // that its last query sees
  const auto seen = [&](int r, int key) {
    return top + r < head.q.count && key < head.visible(top + r);
  };
  float* scores = all_scores + (head.first_row + top) * a.keys.rows;
  const size_t pitch = a.keys.rows;

  // The scores, and each row's maximum.
  float row_max[kWarpQueries];
  for (float& value : row_max) value = -kInfinity;
  shared.q.load(head.q, place.first);
  for (int first = 0; first < keys; first += kKeys) {
    shared.kv.load(head.k, first);
    __syncthreads();
    float dots[kWarpQueries];
    dot_rows(dots, shared.q, shared.kv);  // S = Q K^T
    for (int r = 0; r < kWarpQueries; ++r) {
      if (!seen(r, first + lane)) continue;
      scores[r * pitch + first + lane] = dots[r] * a.scale;
      row_max[r] = fmaxf(row_max[r], dots[r] * a.scale);
    }
    __syncthreads();
  }
  for (float& value : row_max) value = warp_max(value);

  // Their exponentials P, and the weighted sum of the values.
  float row_sum[kWarpQueries] = {}, acc[kWarpQueries][kLaneDims] = {};
  for (int first = 0; first < keys; first += kKeys) {
    shared.kv.load(head.v, first);
    float p[kWarpQueries];
    for (int r = 0; r < kWarpQueries; ++r) {
      p[r] = seen(r, first + lane) ? expf(scores[r * pitch + first + lane] - row_max[r]) : 0;
      row_sum[r] += p[r];
    }
    __syncthreads();
    add_rows(acc, p, shared.kv);  // O += P V
    __syncthreads();
  }

#pragma unroll
  for (int r = 0; r < kWarpQueries; ++r) {
    finish_row(a, head, top + r, acc[r], row_max[r], row_sum[r]);
  }
}
