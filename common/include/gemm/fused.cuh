// The whole epilogue: activation(alpha * sum + beta * C + bias), while the sum is in its register.

#pragma once

#include <gemm/fragments.cuh>

#ifndef ACTIVATION
#define ACTIVATION none
#endif
#ifndef BIAS  // its type. It may differ from row to row, from column to column, or both.
#define BIAS void
#define BIAS_BY_ROW false
#define BIAS_BY_COLUMN false
#endif

namespace activation {

template <typename T>
__device__ inline T none(T x) {
  return x;
}

template <typename T>
__device__ inline T relu(T x) {
  return x < 0 ? 0 : x;  // which keeps a NaN, unlike fmaxf
}

// The tensor cores stand still during an epilogue, so its instructions count. Each of these is one,
// since it takes numbers too small for a normal float to be 0.
__device__ inline float two_to(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
__device__ inline float one_over(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// x times the chance that a standard normal variable is below x. For 16-bit results, the chance
// that it is below -t comes from a polynomial fitted to its logarithm, to within 4e-7.
__device__ inline float gelu(float x) {
  if constexpr (sizeof(Output) > 2) return 0.5f * x * (1 + erff(0.70710678f * x));
  const float t = fminf(fabsf(x), 100);
  const float slope =
      (((-0.00052043935f * t + 0.0073974202f) * t - 0.052561097f) * t - 0.45925477f) * t -
      1.1510913f;
  return relu(x) - t * two_to(slope * t - 1);
}
__device__ inline double gelu(double x) { return 0.5 * x * (1 + erf(0.7071067811865476 * x)); }

__device__ inline float swish(float x) { return x * one_over(1 + two_to(-1.442695041f * x)); }
__device__ inline double swish(double x) { return x / (1 + exp(-x)); }

}  // namespace activation

template <typename T>
struct Bias {
  const T* data;
  int64_t pitch, batch_stride;

  // A value beyond C's edge is never stored, so any bias will do for it.
  __device__ Sum at(const Matrix<Output>& C, int batch, int row, int col) const {
    const T* line = data + batch * batch_stride + (BIAS_BY_ROW ? min(row, C.rows - 1) * pitch : 0);
    return Sum(line[BIAS_BY_COLUMN ? min(col, C.cols - 1) : 0]);
  }

  template <int kCount>
  __device__ void add(Sum (&strip)[kCount][4], const Matrix<Output>& C, int batch, int top,
                      int left) const {
    if constexpr (BIAS_BY_ROW) {
      for_each_pair(strip, [&](int row, int col, Sum& x, Sum& y) {
        x += at(C, batch, top + row, left + col);
        y += at(C, batch, top + row, left + col + 1);
      });
    } else {
      // There are no registers to load all that a lane needs at once, and one load after another
      // would wait for L2 each time. So each lane loads every 32nd column, and they share.
      Sum own[ceil_div(kCount, 4)];
      for (int i = 0; 4 * i < kCount; ++i) own[i] = at(C, batch, 0, left + 32 * i + lane_index());
#pragma unroll
      for (int i = 0; i < 2 * kCount; ++i) {
        const int n = i / 2, lane = n % 4 * 8 + lane_index() % 4 * 2 + i % 2;
        const Sum bias = __shfl_sync(0xffffffff, own[n / 4], lane);
        strip[n][i % 2] += bias;
        strip[n][i % 2 + 2] += bias;
      }
    }
  }
};

struct Fused {
  static constexpr bool kHasBias = !kSameType<BIAS, void>;

  Blend blend;
  Bias<Either<kHasBias, BIAS, Sum>> bias;

  // For a strip of fragments, as Blend's.
  template <int kCount>
  __device__ auto& apply(Sum (&strip)[kCount][4], const Matrix<Output>& C, int batch, int top,
                         int left) const {
    blend.apply(strip, C, batch, top, left);
    if constexpr (kHasBias) bias.add(strip, C, batch, top, left);
    for_each_pair(strip, [](int, int, Sum& x, Sum& y) {
      x = activation::ACTIVATION(x);
      y = activation::ACTIVATION(y);
    });
    return strip;
  }

  // What follows the blend, for one value.
  __device__ Sum finish(Sum value, const Matrix<Output>& C, int batch, int row, int col) const {
    return activation::ACTIVATION(kHasBias ? value + bias.at(C, batch, row, col) : value);
  }

  // For kernels whose accumulators are not fragments: one sum, or four neighbouring floats.
  __device__ void store(Sum sum, const Matrix<Output>& C, int batch, int row, int col) const {
    Output& c = *C.at(batch, row, col);
    const Sum old = blend.beta == 0 ? 0 : Sum(c);
    c = Output(finish(blend.alpha * sum + blend.beta * old, C, batch, row, col));
  }

  __device__ void store_four(float4 four, const Matrix<Output>& C, int batch, int row,
                             int col) const {
    float4& c = *reinterpret_cast<float4*>(C.at(batch, row, col));
    const float4 old = blend.beta == 0 ? float4{} : c;
    const auto one = [&](Sum sum, Sum before, int i) {
      return float(finish(blend.alpha * sum + blend.beta * before, C, batch, row, col + i));
    };
    c = {one(four.x, old.x, 0), one(four.y, old.y, 1), one(four.z, old.z, 2),
         one(four.w, old.w, 3)};
  }
};
