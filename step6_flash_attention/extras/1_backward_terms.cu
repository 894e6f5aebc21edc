// Before the backward pass: the two numbers that it needs for each query. Eight lanes take one.

#include "attention/gradients.cuh"
#include "base/reduce.cuh"
#include "base/vector.cuh"

#ifndef WIDTH  // elements to a load: 1 unless the rows are aligned
#define WIDTH 1
#endif

constexpr int kLanes = 8, kThreads = 256, kQueries = kThreads / kLanes;

// Unless it is null, d_lse is the gradient of the log-sum-exp, which acts as a part of delta does.
extern "C" __global__ void __launch_bounds__(kThreads)
    backward_terms(Attention a, Gradients g, const float* d_lse) {
  const Place place = a.query_tiles(kQueries)[blockIdx.x];
  const Head head = a.head(place.batch, place.head);
  const auto d_o = g.d_o.rows(place.batch, place.head, a.queries[place.batch], a.dim);
  const int query = place.first + threadIdx.x / kLanes;

  float delta = 0;
#pragma unroll
  for (int first = 0; first < kDim; first += kLanes * WIDTH) {
    const int d = first + threadIdx.x % kLanes * WIDTH;
    if (query >= head.q.count || d >= a.dim) continue;
    const auto left = load_vector<WIDTH>(head.o[query] + d);
    const auto right = load_vector<WIDTH>(d_o[query] + d);
    for (int i = 0; i < WIDTH; ++i) delta += float(left[i]) * float(right[i]);
  }
  delta = lanes_reduce<kLanes>(delta, [](float x, float y) { return x + y; });

  if (query >= head.q.count || threadIdx.x % kLanes > 0) return;
  const size_t index = head.first_row + query;
  const float lse = a.lse[index];
  g.terms[index] = lse == -kInfinity ? QueryTerms{kInfinity, 0}
                                     : QueryTerms{lse * kLog2E, delta - (d_lse ? d_lse[index] : 0)};
}
