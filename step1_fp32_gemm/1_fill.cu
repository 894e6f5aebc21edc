// Fill: one thread per element.
//
// There is no loop over the array. The launch starts at least n threads, they all run this same
// function, and each works out from its position which element is its own.

#include "base/element.cuh"  // Element is float, unless the compiler is told otherwise

extern "C" __global__ void fill(Element* x, Element value, size_t n) {
  // The product can pass 2^32, so widen before multiplying.
  const size_t i = static_cast<size_t>(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < n) x[i] = value;  // the last block usually has threads to spare
}
