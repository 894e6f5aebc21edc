// Arange: 0, 1, 2, ...
//
// Each thread writes down its own index, which makes the numbering of threads visible.

#include "base/element.cuh"

extern "C" __global__ void arange(Element* x, size_t n) {
  const size_t i = static_cast<size_t>(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < n) x[i] = static_cast<Element>(i);
}
