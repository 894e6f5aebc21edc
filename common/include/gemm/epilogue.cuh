// Which epilogue a tensor-core rung ends with, chosen when it is compiled.

#pragma once

#include <gemm/fused.cuh>

// Scales along one side of C. Beyond their end come ones, so there may be none at all.
struct ScaleList {
  const float* values;
  int count;

  __device__ float operator[](int i) const { return i < count ? values[i] : 1.0f; }
};

// The epilogue of quantized_gemm: a scale for each row of C, and one for each column.
struct Scales {
  ScaleList rows, cols;

  // There are no registers for a second strip, so the floats take the place of the accumulators.
  template <int kCount>
  __device__ auto& apply(Sum (&strip)[kCount][4], const Matrix<Output>&, int, int top,
                         int left) const {
    auto& floats = reinterpret_cast<float (&)[kCount][4]>(strip);
    const int row = top + lane_index() / 4, col = left + lane_index() % 4 * 2;
    const float upper = rows[row], lower = rows[row + 8];
    const ScaleList own{cols.values + col, cols.count - col};
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      for (int i = 0; i < 2; ++i) {
        const float scale = own[8 * n + i];
        floats[n][i] = float(strip[n][i]) * upper * scale;
        floats[n][i + 2] = float(strip[n][i + 2]) * lower * scale;
      }
    }
    return floats;
  }
};

#ifndef EPILOGUE
#define EPILOGUE Blend
#endif
using Epilogue = EPILOGUE;
