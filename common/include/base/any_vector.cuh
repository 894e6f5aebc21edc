// Stores a vector of any size, with as few instructions as that size allows.

#pragma once

#include <base/vector.cuh>

template <int kCount, typename T>
__device__ inline void store_any_vector(T* first, const Vector<T, kCount>& vector) {
  if constexpr (sizeof(vector) < 8) {
    *reinterpret_cast<Vector<T, kCount>*>(first) = vector;
  } else if constexpr (sizeof(vector) <= 16) {
    store_vector(first, vector);
  } else {
    const auto* halves = reinterpret_cast<const Vector<T, kCount / 2>*>(&vector);
    store_any_vector(first, halves[0]);
    store_any_vector(first + kCount / 2, halves[1]);
  }
}
