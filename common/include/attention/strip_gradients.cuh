// The backward pass between its products, on strips that lie in the tensor cores' registers.

#pragma once

#include <attention/strip_softmax.cuh>
// After it, which sets the default Element.
#include <attention/gradients.cuh>

// The terms of element i of fragment n. `terms` starts at the strip's first query.
__device__ inline QueryTerms terms_of(const QueryTerms* terms, int n, int i) {
  return terms[kForKeys ? 8 * n + lane_index() % 4 * 2 + i % 2 : lane_index() / 4 + i / 2 * 8];
}

// Turns the scores of the strip at (own, other) into the probabilities P that the forward pass had.
template <int kCount, typename Walk>
__device__ inline void to_probabilities(float (&scores)[kCount][4], const QueryTerms* terms,
                                        const Walk& walk, int own, int other) {
  if constexpr (!kForKeys) {
    mask_strip(scores, walk.head, own, other);
  } else if (!walk.sees(own + 15, other)) {
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      for (int i = 0; i < 4; ++i) {
        const int key = own + lane_index() / 4 + i / 2 * 8;
        const int query = other + 8 * n + lane_index() % 4 * 2 + i % 2;
        if (!walk.sees(key, query)) scores[n][i] = -kInfinity;
      }
    }
  }
  const float scale = walk.a.scale * kLog2E;
#pragma unroll
  for (int n = 0; n < kCount; ++n) {
    for (int i = 0; i < 4; ++i) {
      scores[n][i] = fast_exp2(scores[n][i] * scale - terms_of(terms, n, i).lse);
    }
  }
}

// Turns dP into dS = P (dP - delta), which is the softmax's gradient.
template <int kCount>
__device__ inline void to_score_gradients(float (&d)[kCount][4], const float (&p)[kCount][4],
                                          const QueryTerms* terms) {
#pragma unroll
  for (int n = 0; n < kCount; ++n) {
    for (int i = 0; i < 4; ++i) d[n][i] = p[n][i] * (d[n][i] - terms_of(terms, n, i).delta);
  }
}
