// Finish LLM.int8's product: scale the integer sums, and add the outliers' columns in floats.
//
// A lane owns one column of y for kTokens tokens, so a weight that it has decoded serves them all.
// It finds the outliers by walking the mask, so the host never needs to know how many there are.

#include "base/element.cuh"

constexpr int kThreads = 128, kTokens = 16;

extern "C" __global__ void __launch_bounds__(kThreads)
    add_outliers(const int* sums, const Element* x, const float* x_scales, const int8_t* W,
                 const float* w_scales, const uint32_t* mask, const Element* bias, Element* y,
                 int M, int N, int K) {
  const int across = ceil_div(N, kThreads), column = blockIdx.x % across * kThreads + threadIdx.x;
  const size_t first = blockIdx.x / across * kTokens;
  const size_t n = min(column, N - 1);  // lanes past the edge stay, for the votes and shuffles
  const auto token = [&](int t) { return min(first + t, size_t(M - 1)); };

  float totals[kTokens];
  for (int t = 0; t < kTokens; ++t) totals[t] = sums[token(t) * N + n] * (x_scales[token(t)] / 127);

  // The warp reads 32 words of the mask at once, and then visits only the bits that are set.
  const int words = mask ? ceil_div(K, 32) : 0;
  for (int start = 0; start < words; start += kWarpSize) {
    const uint32_t own = start + lane_index() < words ? mask[start + lane_index()] : 0;
    for (uint32_t lanes = __ballot_sync(0xffffffff, own); lanes; lanes &= lanes - 1) {
      const int lane = __ffs(lanes) - 1;
      for (uint32_t bits = __shfl_sync(0xffffffff, own, lane); bits; bits &= bits - 1) {
        const int k = (start + lane) * 32 + __ffs(bits) - 1;
        const float code = W[n * K + k];
        for (int t = 0; t < kTokens; ++t) totals[t] += float(x[token(t) * K + k]) * code;
      }
    }
  }

  const float scale = w_scales[n] / 127, offset = bias ? float(bias[n]) : 0.0f;
  for (int t = 0; t < kTokens; ++t) {
    if (first + t < M && column < N) y[(first + t) * N + n] = totals[t] * scale + offset;
  }
}
