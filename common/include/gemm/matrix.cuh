// How the kernels from step 3 on are told about a matrix.

#pragma once

#include <base/basics.cuh>

// A batch of row-major matrices in global memory. Every row starts on a 16-byte boundary, and
// where `cols` does not end on one, the row is padded up to it (an input's with zeros).
template <typename T>
struct Matrix {
  T* data;
  int64_t pitch;         // elements from one row to the next
  int64_t batch_stride;  // elements from one matrix to the next; 0 repeats one matrix
  int batches, rows, cols;

  __device__ bool contains(int row, int col) const { return row < rows && col < cols; }
  __device__ T* at(int batch, int row, int col) const {
    return data + batch * batch_stride + row * pitch + col;
  }
};

// Which axis of each operand is contiguous, for the kernels that can read both. An operand is
// passed as it is stored: A as M x K and B as N x K if K is contiguous, or as K x M and K x N.
#ifndef A_ALONG_K
#define A_ALONG_K true
#endif
#ifndef B_ALONG_K
#define B_ALONG_K true
#endif
