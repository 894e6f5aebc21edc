// Add a sublayer's result to a token's residual stream, and apply RMSNorm for the next sublayer.
//
// With one token this is one block, and its time is all waiting. So the sum and the norm share a
// launch, and the weights are fetched while the kernel before is still at work. The residual stream
// stays in float32: once it is large, float16 would round the sublayers' small additions away.

#include "base/element.cuh"
#include "base/reduce.cuh"
#include "base/vector.cuh"
#include "ptx/dependent.cuh"

#ifndef HIDDEN
#define HIDDEN 4096
#endif

constexpr int kHidden = HIDDEN, kThreads = 256;
constexpr int kVectors = ceil_div(kHidden, 4 * kThreads);  // of four elements, for each thread
static_assert(kHidden % 4 == 0, "a row must be whole vectors");

__device__ int column(int v) { return 4 * (v * kThreads + threadIdx.x); }

// This thread's share of a row. Past its end, or if there is no row, zeros.
template <typename T>
__device__ void load_share(Vector<T, 4> (&share)[kVectors], const T* row) {
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    share[v] = row && column(v) < kHidden ? load_vector<4>(row + column(v)) : Vector<T, 4>{};
  }
}

// A block for each token. x += sublayer, unless that is null, and then y = RMSNorm(x).
extern "C" __global__ void __launch_bounds__(kThreads)
    residual_norm(float* x, const Element* sublayer, const float* weight, Element* y, float eps) {
  const size_t start = size_t{blockIdx.x} * kHidden;
  Vector<float, 4> weights[kVectors], sums[kVectors];
  Vector<Element, 4> added[kVectors];
  let_next_kernel_start();
  load_share(weights, weight);
  wait_for_previous_kernel();
  load_share(sums, x + start);
  load_share(added, sublayer ? sublayer + start : nullptr);

  float squares = 0.0f;
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    for (int i = 0; i < 4; ++i) {
      sums[v][i] += float(added[v][i]);
      squares += sums[v][i] * sums[v][i];
    }
  }
  const float scale = rsqrtf(block_sum<kThreads>(squares) / kHidden + eps);

#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (column(v) >= kHidden) break;
    Vector<Element, 4> normed;
    for (int i = 0; i < 4; ++i) normed[i] = sums[v][i] * scale * weights[v][i];
    store_vector(x + start + column(v), sums[v]);
    store_vector(y + start + column(v), normed);
  }
}
