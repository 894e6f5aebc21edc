// Widen weights to the activations' type, for a GEMM rung. As in dequantize, threads make vectors.

#include "base/vector.cuh"
#include "ptx/dependent.cuh"
#include "quant/narrow.cuh"

constexpr int kThreads = 256;
constexpr int kVectors = 4;  // for each thread, so that several loads are in flight
using Source = Vector<uint32_t, 4 / kWidening>;

extern "C" __global__ void __launch_bounds__(kThreads)
    widen(const Source* narrow, uint4* wide, size_t count) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const size_t first = static_cast<size_t>(blockIdx.x) * kThreads * kVectors + threadIdx.x;
  Source loaded[kVectors];
  for (int v = 0; v < kVectors; ++v) loaded[v] = narrow[min(first + v * kThreads, count - 1)];
  for (int v = 0; v < kVectors; ++v) {
    const uint32_t* words = loaded[v].values;
    const uint4 result{widened(words, 0), widened(words, 1), widened(words, 2), widened(words, 3)};
    if (first + v * kThreads < count) wide[first + v * kThreads] = result;
  }
}
