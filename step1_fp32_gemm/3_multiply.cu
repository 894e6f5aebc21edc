// Multiply two arrays, element by element.
//
// The first kernel that reads memory. It moves three elements for each multiplication, so memory
// sets its speed and the arithmetic is free.

#include "base/element.cuh"

extern "C" __global__ void multiply(const Element* a, const Element* b, Element* c, size_t n) {
  const size_t i = static_cast<size_t>(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < n) c[i] = a[i] * b[i];
}
