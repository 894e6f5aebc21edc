// What a preview of an optimizer's step finds out about a whole tensor.
//
// Each block of threads writes down its own findings, and a later kernel combines them in a fixed
// order. Atomic additions would give other bits on every run.

#pragma once

#include <optim/optimizer_state.cuh>
#include <optim/update_rules.cuh>

struct Findings {
  float direction_squares = 0.0f, parameter_squares = 0.0f;  // sums
  States extremes = {};                                      // of the new states

  __device__ void add(const Findings& other) {
    direction_squares += other.direction_squares;
    parameter_squares += other.parameter_squares;
    for (int k = 0; k < kMostStates; ++k) extremes[k] = farther(extremes[k], other.extremes[k]);
  }

  // One element's. A NaN or an infinity is left out, or it would spoil all the others.
  __device__ void add(float direction, float parameter, const States& states) {
    const auto square = [](float x) { return isfinite(x) ? x * x : 0.0f; };
    add({square(direction), square(parameter), {states[0], states[1], states[2]}});
  }

  // Every thread gets those of the whole block.
  template <int kThreads>
  __device__ Findings of_block() const {
    Findings all{block_sum<kThreads>(direction_squares), block_sum<kThreads>(parameter_squares)};
    for (int k = 0; k < kMostStates; ++k) {
      all.extremes[k] = block_reduce<kThreads>(extremes[k], farther);
    }
    return all;
  }
};

// For a kernel of one block: the findings of all of the preview's blocks.
template <int kThreads>
__device__ inline Findings combined(const Findings* parts, int count) {
  Findings mine;
  for (int i = threadIdx.x; i < count; i += kThreads) mine.add(parts[i]);
  return mine.of_block<kThreads>();
}
