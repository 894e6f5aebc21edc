// An optimizer's step: load, decode, apply the rule, encode, store. One pass over memory.
//
// The rule and the state's format are chosen when this is compiled, and know nothing of each other.
// A warp owns 256 elements at a time, which is one block of 8-bit state. So shuffles find the
// block's new scale, and the state is never in memory as floats.

#include "base/element.cuh"
#include "optim/optimizer_findings.cuh"

#ifndef RULE
#define RULE Adam
#define FORMAT kBlockWise
#define PREVIEW 0
#endif

using Rule = RULE;
constexpr Format kFormat = Format::FORMAT;
constexpr bool kPreview = PREVIEW;  // change nothing, and report what the step would do
constexpr bool kCoded = kFormat != Format::kFloats;
constexpr int kThreads = 256, kWarps = kThreads / kWarpSize;

struct Arrays {
  Element* parameters;
  const Element* gradients;
  size_t count;
  StoredState<kFormat> states[kMostStates];
  const Maps* maps;
  const float *clip, *cap;  // factors for the gradient and for the direction, or null
  Findings* findings;       // one for each block of a preview
};

// A lane's share of a block, in registers.
struct Share {
  Vector<Element, kEach> parameters, gradients;
  StateValues states[kMostStates] = {};

  __device__ Share(const Arrays& arrays, StateBlock block, const Maps& maps)
      : parameters(block.load(arrays.parameters)), gradients(block.load(arrays.gradients)) {
    for (int k = 0; k < Rule::kStates; ++k) {
      states[k] = arrays.states[k].load(block, maps, k == Rule::kSquares);
    }
  }
};

// Element i of a share takes its step.
__device__ inline void update(Share& share, int i, const Numbers& numbers, float clip, float cap,
                              Findings& findings) {
  const float p = share.parameters[i], g = share.gradients[i];
  const bool skipped = numbers.skip_zeros != 0.0f && g == 0.0f;
  States states = {share.states[0][i], share.states[1][i], share.states[2][i]};
  const float direction =
      Rule::direction(numbers.sign * clip * g + numbers.decay * p, states, numbers);

  // An infinite state would become the scale, and ruin its neighbours. This element starts afresh.
  const bool spoiled = kCoded && !isfinite(states[0] + states[1] + states[2]);
  for (int k = 0; k < Rule::kStates; ++k) {
    states[k] = skipped ? share.states[k][i] : spoiled ? 0.0f : states[k];
    share.states[k][i] = states[k];
  }
  share.parameters[i] = skipped ? p : numbers.shrink * p - numbers.rate * cap * direction;
  if constexpr (kPreview) findings.add(skipped ? 0.0f : direction, p, states);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    optimizer_step(const Arrays arrays, const Numbers numbers) {
  __shared__ Maps maps;
  if constexpr (kCoded) share(maps, *arrays.maps);
  const float clip = arrays.clip ? *arrays.clip : 1.0f, cap = arrays.cap ? *arrays.cap : 1.0f;
  Findings findings;

  size_t index = blockIdx.x * kWarps + warp_index();
  for (; index * kStateBlockSize < arrays.count; index += gridDim.x * kWarps) {
    const size_t left = arrays.count - index * kStateBlockSize;
    const StateBlock block{index,
                           left < kStateBlockSize ? static_cast<int>(left) : kStateBlockSize};
    // Told that the block is whole, the compiler starts all its loads with no branch between them.
    Share mine = block.count == kStateBlockSize ? Share(arrays, {index, kStateBlockSize}, maps)
                                                : Share(arrays, block, maps);
#pragma unroll
    for (int i = 0; i < kEach; ++i) update(mine, i, numbers, clip, cap, findings);

    if constexpr (!kPreview) {
      block.store(arrays.parameters, mine.parameters);
#pragma unroll
      for (int k = 0; k < Rule::kStates; ++k) {
        arrays.states[k].store(block, mine.states[k], maps, k == Rule::kSquares);
      }
    }
  }

  if constexpr (kPreview) {
    findings = findings.of_block<kThreads>();
    if (threadIdx.x == 0) arrays.findings[blockIdx.x] = findings;
  }
}
