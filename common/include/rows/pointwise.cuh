// y = f(x), element by element, at the speed of a copy.

#pragma once

#include <base/element.cuh>
#include <base/vector.cuh>

// Where another header also has a kThreads, this one is elementwise::kThreads.
inline namespace elementwise {

constexpr int kThreads = 256;
constexpr int kWidth = 16 / sizeof(Element);  // elements in a vector, which one instruction moves

// A thread takes one vector, so x and y must start on 16-byte boundaries. f works on floats.
template <typename Function>
__device__ inline void pointwise(const Element* x, Element* y, size_t n, Function f) {
  const size_t first = (static_cast<size_t>(blockIdx.x) * kThreads + threadIdx.x) * kWidth;
  if (first + kWidth <= n) {
    Vector<Element, kWidth> values = load_vector<kWidth>(x + first);
    for (int i = 0; i < kWidth; ++i) values[i] = f(values[i]);
    store_vector(y + first, values);
  } else {  // the array may end inside a vector
    for (size_t i = first; i < n; ++i) y[i] = f(x[i]);
  }
}

}  // namespace elementwise
