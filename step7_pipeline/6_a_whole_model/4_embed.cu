// The way into a model: each token's vector is its row of a table, of floats or of ggml's blocks.
//
// The kernel also counts the tokens. A CUDA graph replays its launches with the same arguments, so
// a position that moves on has to be kept in memory, where the later kernels look it up.

#include "ptx/dependent.cuh"
#include "quant/blocks.cuh"

#ifndef TABLE
#define TABLE __half
#endif

constexpr int kThreads = 256;

template <typename T>
__device__ float value(const T* table, size_t i) {
  if constexpr (sizeof(T) > sizeof(float)) {
    return table[i / kBlockSize].weight(i % kBlockSize);
  } else {
    return table[i];
  }
}

// The grid has a row of blocks for each token. `length` ends up counting these tokens too.
extern "C" __global__ void __launch_bounds__(kThreads)
    embed(const TABLE* table, const int* tokens, float* x, int* length, int vocab, int hidden) {
  let_next_kernel_start();
  const size_t row = blockIdx.y, token = tokens[row];
  const int col = blockIdx.x * kThreads + threadIdx.x;
  if (row == 0 && col == 0) *length += gridDim.y;
  if (col >= hidden) return;
  x[row * hidden + col] = token < vocab ? value(table, token * hidden + col) : nanf("");
}
