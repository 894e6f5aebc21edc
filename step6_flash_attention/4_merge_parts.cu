// After attention_decode: a block joins the parts of one query of one head.

#include "attention/merge.cuh"
#include "ptx/dependent.cuh"

constexpr int kThreads = 256;
constexpr int kAcross = kDim / 4, kTeams = kThreads / kAcross;  // a team takes every kTeams-th part

extern "C" __global__ void __launch_bounds__(kThreads) merge_parts(Attention a, Parts parts) {
  __shared__ Merged of_team[kTeams][kAcross];
  const int team = threadIdx.x / kAcross, d = threadIdx.x % kAcross * 4;
  let_next_kernel_start();
  wait_for_previous_kernel();

  const Place place = a.query_tiles(1)[blockIdx.x];
  const Head head = a.head(place.batch, place.head);
  if (place.first >= head.q.count) return;
  const size_t index = head.first_row + place.first;

  Merged whole = Merged::of_no_keys();
#pragma unroll 4
  for (int part = team; part < parts.count; part += kTeams) whole.add(parts.load(index, part, d));
  of_team[team][d / 4] = whole;
  __syncthreads();
  if (team > 0) return;
  for (int t = 1; t < kTeams; ++t) whole.add(of_team[t][d / 4]);
  whole.store(a, head.o[place.first], index, d);
}
