// Between a step's preview and the step: the static scales, and the cap on the update's norm.
//
// Both depend on a whole tensor, and a kernel's blocks cannot wait for each other. This kernel is
// one block. Its answers stay on the device, so the host need not wait for them either.

#include "optim/optimizer_findings.cuh"

constexpr int kThreads = 256;

struct Scales {
  float* of_state[kMostStates];  // null, unless that state has a static scale
};

extern "C" __global__ void __launch_bounds__(kThreads)
    optimizer_limits(const Findings* parts, int count, float max_unorm, float* cap, Scales scales,
                     float* old_scales) {
  const Findings all = combined<kThreads>(parts, count);
  if (threadIdx.x != 0) return;

  // A parameter that is all zeros has no cap, or it could never leave them.
  const float norm = sqrtf(all.direction_squares), most = max_unorm * sqrtf(all.parameter_squares);
  *cap = most > 0.0f && norm > most ? most / norm : 1.0f;

  // The step decodes with the old scale, and encodes with the new one.
  for (int k = 0; k < kMostStates; ++k) {
    if (float* scale = scales.of_state[k]) {
      old_scales[k] = *scale;
      *scale = all.extremes[k];
    }
  }
}
