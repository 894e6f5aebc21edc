// RMSNorm's backward pass. With r = 1 / sqrt(mean(x²) + eps), n = r x and g = weight dy:
//
//   dx      = r (g - n mean(g n))   along each row
//   dweight = Σ n dy                down each column
//
// The second sum crosses rows. A team takes many rows in turn and keeps its part of that sum in
// registers, so x and dy are read only once, and no atomic is needed. sum_rows.cu adds the parts.

#include "rows/row_slice.cuh"

#ifndef WEIGHT
#define WEIGHT Element
#endif
#ifndef RESIDUAL
#define RESIDUAL false
#endif
using Weights = Vector<WEIGHT, kWidth>;
using Sums = Vector<float, kWidth>;

// With RESIDUAL, x was a result too, and its own gradient `d_residual` is added to dx. `parts` has
// a row for each team, or is null. If rows are ragged, the number of teams is a multiple of kWidth:
// then all of a team's rows start alike, and a thread always meets the same columns.
extern "C" __global__ void __launch_bounds__(kThreads, 512 / kThreads) TEAM_CLUSTER
    rmsnorm_backward(const Element* x, const WEIGHT* weight, const Element* dy,
                     const Element* d_residual, Element* dx, float* parts, int64_t rows,
                     int64_t cols, float eps) {
  const int64_t teams = int64_t{gridDim.x / kCluster} * kRows;
  const RowSlice part(team_index(), teams, cols);
  const float share = 1.0f / cols;  // of one element in a mean
  Held xs[kVectors], dys[kVectors], residuals[kVectors];
  Sums dweight[kVectors] = {};

  // The registers are full, so each thread keeps its own weights in shared memory.
  extern __shared__ Weights weights[][kThreads];
  const auto hold_weights = [&](int chunk) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v)
      weights[v][threadIdx.x] = part.load_by_column(weight, chunk, v);
  };
  if (!kLongRows) hold_weights(0);
  join_team();

  for (int round = 0; round * teams < rows; ++round) {
    const RowSlice row = part.below(round * teams, rows);
    const auto hold = [&](int chunk) {
      row.hold(xs, x, chunk);
      row.hold(dys, dy, chunk);
      if (RESIDUAL) row.hold(residuals, d_residual, chunk);
      if (kLongRows) hold_weights(chunk);
    };

    // Few teams fit an SM, and memory would idle while they compute. So the next row sets out now.
    const RowSlice next = part.below((round + 1) * teams, rows);
    next.prefetch(x);
    next.prefetch(dy);
    if (RESIDUAL) next.prefetch(d_residual);

    float sums[2] = {};  // of x², and of g x
    for (int chunk = 0; chunk < part.chunks(); ++chunk) {
      hold(chunk);
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        const Weights w = weights[v][threadIdx.x];
        for (int i = 0; i < kWidth; ++i) {
          if (kRagged && !part.has(chunk, v, i)) continue;  // otherwise zeros lie beyond the row
          sums[0] += xs[v][i] * xs[v][i];
          sums[1] += xs[v][i] * dys[v][i] * float(w[i]);
        }
      }
    }
    team_sums(sums, round);
    const float r = row.exists() ? rsqrtf(sums[0] * share + eps) : 0.0f;
    const float mean = sums[1] * r * share;

    // Backwards, since the last chunk is still held, and those before it may be in the cache.
    for (int chunk = part.chunks() - 1; chunk >= 0; --chunk) {
      if (chunk < part.chunks() - 1) hold(chunk);
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        // A long row's part does not fit registers, so it is added up where it is stored.
        if (kLongRows && parts) dweight[v] = round ? part.load(parts, chunk, v) : Sums{};
        const Weights w = weights[v][threadIdx.x];
        Values result;
        for (int i = 0; i < kWidth; ++i) {
          const float n = r * xs[v][i], g = float(w[i]) * dys[v][i];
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
}
