// RMSNorm's backward pass. With r = 1 / sqrt(mean(x²) + eps), n = r x and g = weight dy:
//
//   dx      = r (g - n mean(g n))   along each row
//   dweight = Σ n dy                down each column
//
// The second sum crosses rows. A team takes many rows in turn and keeps its part of that sum in
// registers, so x and dy are read only once, and no atomic is needed. sum_rows.cu adds the parts.

#include "row_slice.cuh"

#ifndef WEIGHT
#define WEIGHT Element
#endif
#ifndef RESIDUAL
#define RESIDUAL false
#endif
#ifndef RESIDENT
#define RESIDENT 512
#endif
using Weight = WEIGHT;
using Sums = Vector<float, kWidth>;

// With RESIDUAL, x was a result too, and its own gradient `d_residual` is added to dx. `parts` has
// a row for each team, or is null. If rows are ragged, the number of teams is a multiple of kWidth:
// then all of a team's rows start alike, and a thread always meets the same columns.
extern "C" __global__ void __launch_bounds__(kThreads, RESIDENT / kThreads) TEAM_CLUSTER
    rmsnorm_backward(const Element* x, const Weight* __restrict__ weight, const Element* dy,
                     const Element* d_residual, Element* dx, float* parts, int64_t rows,
                     int64_t cols, float eps) {
  const int64_t teams = int64_t{gridDim.x / kCluster} * kRows;
  const RowSlice part(team_index(), teams, cols);
  Held xs[kVectors], dys[kVectors], residuals[kVectors];
  Vector<Weight, kWidth> weights[kVectors];
  Sums dweight[kVectors] = {};

  const auto hold_weights = [&](int chunk) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) weights[v] = part.load_by_column(weight, chunk, v);
  };
  if (!kLongRows) hold_weights(0);

  for (int round = 0; round * teams < rows; ++round) {
    const RowSlice row(round * teams + team_index(), rows, cols);
    const auto hold = [&](int chunk) {
      row.hold(xs, x, chunk);
      row.hold(dys, dy, chunk);
      if (RESIDUAL) row.hold(residuals, d_residual, chunk);
      if (kLongRows) hold_weights(chunk);
    };

    float sums[2] = {};  // of x², and of g x
    for (int chunk = 0; chunk < part.chunks(); ++chunk) {
      hold(chunk);
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        for (int i = 0; i < kWidth; ++i) {
          sums[0] += xs[v][i] * xs[v][i];
          sums[1] += xs[v][i] * dys[v][i] * float(weights[v][i]);
        }
      }
    }
    team_sums(sums, round);
    const bool exists = round * teams + team_index() < rows;
    const float r = exists ? rsqrtf(sums[0] / cols + eps) : 0.0f, mean = sums[1] * r / cols;

    // Backwards, since the last chunk is still held, and those before it may be in the cache.
    for (int chunk = part.chunks() - 1; chunk >= 0; --chunk) {
      if (chunk < part.chunks() - 1) hold(chunk);
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        // A long row's part does not fit registers, so it is added up where it is stored.
        if (kLongRows && parts) dweight[v] = round ? part.load(parts, chunk, v) : Sums{};
        Values result;
        for (int i = 0; i < kWidth; ++i) {
          const float n = r * xs[v][i], g = float(weights[v][i]) * dys[v][i];
          result[i] = r * (g - n * mean) + (RESIDUAL ? residuals[v][i] : 0.0f);
          dweight[v][i] += n * dys[v][i];
        }
        row.store(dx, chunk, v, result);
        if (kLongRows && parts) part.store(parts, chunk, v, dweight[v]);
      }
    }
  }

  if (!kLongRows && parts) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) part.store(parts, 0, v, dweight[v]);
  }
  leave_team();
}
