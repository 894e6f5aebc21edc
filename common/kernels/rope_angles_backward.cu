// The gradients of rope_table's cos and sin, for a model that learns its angles.
//
// A row of a table served every head of each token that stands at its position. A warp takes 32
// pairs of one row, and looks for those tokens itself, so it needs no atomic to add them up.

#include "rows/rope_pairs.cuh"

constexpr int kThreads = 128;

extern "C" __global__ void __launch_bounds__(kThreads)
    rope_angles_backward(Strided x, Strided dy, TABLE* dcos, TABLE* dsin, Problem problem) {
  const int64_t warp = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kWarpSize;
  const int64_t warps_in_row = (problem.turned() + kWarpSize - 1) / kWarpSize;
  const int64_t line = warp / warps_in_row, row = line % problem.rows, table = line / problem.rows;
  if (table >= problem.tables) return;  // whole warps leave together

  const int64_t pair = warp % warps_in_row * kWarpSize + lane_index();
  const bool has_pair = pair < problem.turned();
  const int64_t first = INTERLEAVED ? 2 * pair : pair;
  const int64_t second = first + (INTERLEAVED ? 1 : problem.turned());
  float dcos1 = 0.0f, dsin1 = 0.0f, dcos2 = 0.0f, dsin2 = 0.0f;

  const auto add_token = [&](int64_t batch, int64_t token) {
#pragma unroll 8
    for (int64_t head = 0; head < (has_pair ? problem.heads : 0); ++head) {
      const Element *values = x.at(batch, head, token), *gradients = dy.at(batch, head, token);
      const float a = values[first], b = values[second];
      const float dy1 = gradients[first], dy2 = gradients[second];
      dcos1 += dy1 * a;  // y₁ = a cos₁ - b sin₁
      dsin1 -= dy1 * b;
      dcos2 += dy2 * b;  // y₂ = a sin₂ + b cos₂
      dsin2 += dy2 * a;
    }
  };

  for (int64_t batch = table; batch < problem.batches; batch += problem.tables) {
    if (!problem.positions) {
      if (row < problem.length) add_token(batch, row);
      continue;
    }
    for (int64_t start = 0; start < problem.length; start += kWarpSize) {
      const int64_t token = start + lane_index();
      const bool here = token < problem.length && problem.position(batch, token) == row;
      for (uint32_t lanes = __ballot_sync(0xffffffff, here); lanes; lanes &= lanes - 1) {
        add_token(batch, start + __ffs(lanes) - 1);
      }
    }
  }

  if (!has_pair) return;
  dcos += line * problem.cols;
  dsin += line * problem.cols;
  if (BY_ELEMENT) {
    dcos[first] = dcos1;
    dsin[first] = dsin1;
    dcos[second] = dcos2;
    dsin[second] = dsin2;
  } else {
    dcos[pair] = dcos1 + dcos2;
    dsin[pair] = dsin1 + dsin2;
  }
}
