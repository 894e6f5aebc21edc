// Attention, naive: a warp takes one query, and goes through the formula in three passes.
//
// Every score goes to global memory, so N queries and N keys need room for N x N floats.

#include "attention/attention.cuh"
#include "base/reduce.cuh"

constexpr int kQueries = 4, kThreads = kQueries * kWarpSize;

extern "C" __global__ void attention_naive(Attention a, float* all_scores) {
  const Place place = a.query_tiles(kQueries)[blockIdx.x];
  const Head head = a.head(place.batch, place.head);
  const int query = place.first + threadIdx.x / kWarpSize, lane = lane_index();
  if (query >= head.q.count) return;  // whole warps leave together, so the shuffles below are safe
  const int keys = head.visible(query);
  float* scores = all_scores + (head.first_row + query) * a.keys.rows;

  // The scores: each lane takes every 32nd key.
  float row_max = -kInfinity;
  for (int key = lane; key < keys; key += kWarpSize) {
    float dot = 0.0f;
    for (int d = 0; d < a.dim; ++d) dot += float(head.q[query][d]) * float(head.k[key][d]);
    scores[key] = dot * a.scale;
    row_max = fmaxf(row_max, dot * a.scale);
  }
  row_max = warp_max(row_max);

  // Their softmax, but for the division.
  float row_sum = 0.0f;
  for (int key = lane; key < keys; key += kWarpSize) {
    scores[key] = expf(scores[key] - row_max);
    row_sum += scores[key];
  }
  row_sum = warp_sum(row_sum);
  __syncwarp();  // each lane is about to read what the others have written

  // The weighted sum of the values: each lane takes every 32nd of their elements.
  for (int d = lane; d < a.dim; d += kWarpSize) {
    float sum = 0.0f;
    for (int key = 0; key < keys; ++key) sum += scores[key] * float(head.v[key][d]);
    head.o[query][d] = keys > 0 ? sum / row_sum : 0.0f;
  }
  if (a.lse && lane == 0) a.lse[head.first_row + query] = row_max + logf(row_sum);
}
