// Timing from inside a kernel, by the SM's own counter of cycles.

#pragma once

// The cycles that one call of `step` takes. Only the last pass counts, so the others fill the
// caches. `steps` is a multiple of kUnroll, which keeps the loop's own cost small.
template <int kUnroll, typename Step>
__device__ inline float cycles_per_step(int passes, int steps, Step step) {
  long long cycles = 0;
#pragma unroll 1
  for (int pass = 0; pass < passes; ++pass) {
    const long long start = clock64();
#pragma unroll 1
    for (int done = 0; done < steps; done += kUnroll) {
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) step();
    }
    cycles = clock64() - start;
  }
  return static_cast<float>(cycles) / steps;
}
