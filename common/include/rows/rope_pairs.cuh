// Where the backward kernels of rope_table find a head's pairs, and their cosines and sines.

#pragma once

#include <base/element.cuh>

#ifndef INTERLEAVED
#define INTERLEAVED false
#endif
#ifndef BY_ELEMENT
#define BY_ELEMENT false  // whether the tables have a column for each element, and not each pair
#endif
#ifndef TABLE
#define TABLE float
#endif
#ifndef POSITION
#define POSITION int
#endif

// An array of (batches, heads, length, dim), whose last axis is contiguous.
struct Strided {
  const Element* data;
  int64_t batch_stride, head_stride, token_stride;

  __device__ const Element* at(int64_t batch, int64_t head, int64_t token) const {
    return data + batch * batch_stride + head * head_stride + token * token_stride;
  }
};

struct Problem {
  const POSITION* positions;  // or null, to count from 0
  int64_t position_stride;    // from one batch entry's positions to the next's
  int64_t batches, heads, length, dim;
  int64_t tables, rows, cols;  // cos and sin have no gaps. `tables` is 1, or the number of batches

  __device__ int64_t position(int64_t batch, int64_t token) const {
    return positions ? positions[batch * position_stride + token] : token;
  }
  // How many pairs are turned. They are the first ones.
  __device__ int64_t turned() const { return BY_ELEMENT ? dim / 2 : cols; }
};
