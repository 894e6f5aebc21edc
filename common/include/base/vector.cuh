// Neighbouring values that move together, 16 bytes to an instruction.

#pragma once

template <typename T, int kCount>
struct __align__(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Vector {
  T values[kCount];

  __device__ T& operator[](int i) { return values[i]; }
  __device__ const T& operator[](int i) const { return values[i]; }
};

template <int kCount, typename T>
__device__ inline Vector<T, kCount> load_vector(const T* first) {
  return *reinterpret_cast<const Vector<T, kCount>*>(first);
}

// The intrinsic is an ordinary store, but one that the compiler cannot break into pieces.
template <int kCount, typename T>
__device__ inline void store_vector(T* first, const Vector<T, kCount>& vector) {
  static_assert(sizeof(vector) == 8 || sizeof(vector) == 16, "store two words or four");
  if constexpr (sizeof(vector) == 8) {
    __stwb(reinterpret_cast<uint2*>(first), reinterpret_cast<const uint2&>(vector));
  } else {
    __stwb(reinterpret_cast<uint4*>(first), reinterpret_cast<const uint4&>(vector));
  }
}
