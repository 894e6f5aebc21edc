// How a warp loads and stores 256 elements of an optimizer's state: as floats, or as 8-bit codes.

#pragma once

#include <base/reduce.cuh>
#include <base/vector.cuh>
#include <quant/code_book.cuh>

// Float32; codes with a scale for each block of 256; or codes with one scale for the whole tensor.
enum class Format { kFloats, kBlockWise, kStatic };

constexpr int kStateBlockSize = 256;
constexpr int kEach = kStateBlockSize / kWarpSize;  // elements for a lane
constexpr int kStateWidth = 4;                      // of them are neighbours: 16 bytes of floats

using StateValues = Vector<float, kEach>;

// A block of an array. Only the last can be short.
struct StateBlock {
  size_t index;
  int count;

  // Where this lane's element i lies in it. The lanes' vectors are side by side.
  __device__ int place(int i) const {
    return (i / kStateWidth * kWarpSize + lane_index()) * kStateWidth + i % kStateWidth;
  }

  __device__ bool has(int i) const { return count == kStateBlockSize || place(i) < count; }

  // Elements beyond the end are 0.
  template <typename T>
  __device__ Vector<T, kEach> load(const T* array) const {
    const T* first = array + index * kStateBlockSize;
    Vector<T, kEach> mine;
    if (count == kStateBlockSize) {
      for (int i = 0; i < kEach; i += kStateWidth) {
        const Vector<T, kStateWidth> vector = load_vector<kStateWidth>(first + place(i));
        for (int j = 0; j < kStateWidth; ++j) mine[i + j] = vector[j];
      }
    } else {
      for (int i = 0; i < kEach; ++i) mine[i] = has(i) ? first[place(i)] : T(0.0f);
    }
    return mine;
  }

  template <typename T>
  __device__ void store(T* array, const Vector<T, kEach>& mine) const {
    T* first = array + index * kStateBlockSize;
    if (count == kStateBlockSize) {
      for (int i = 0; i < kEach; i += kStateWidth) {
        Vector<T, kStateWidth> vector;
        for (int j = 0; j < kStateWidth; ++j) vector[j] = mine[i + j];
        if constexpr (sizeof(T) == 1) {
          __stwb(reinterpret_cast<int*>(first + place(i)), reinterpret_cast<const int&>(vector));
        } else {
          store_vector(first + place(i), vector);
        }
      }
    } else {
      for (int i = 0; i < kEach; ++i) {
        if (has(i)) first[place(i)] = mine[i];
      }
    }
  }
};

// The dynamic 8-bit maps. Squares need no sign, so theirs has twice the values in each decade.
struct Maps {
  struct {
    CodeBook<8> book;
    SearchTree<8> tree;
  } with_sign, for_squares;
};

// The one that is farther from 0, with its sign.
__device__ inline float farther(float a, float b) {
  return a + b >= 0.0f ? fmaxf(a, b) : fminf(a, b);
}

// One state of one parameter, in global memory.
template <Format kFormat>
struct StoredState {
  Either<kFormat == Format::kFloats, float, uint8_t>* data;
  const float* old_scales;
  float* new_scales;  // for kBlockWise, the same array

  __device__ StateValues load(StateBlock block, const Maps& maps, bool squares) const {
    if constexpr (kFormat == Format::kFloats) {
      return block.load(data);
    } else {
      const CodeBook<8>& book = (squares ? maps.for_squares : maps.with_sign).book;
      const float scale = old_scales[kFormat == Format::kBlockWise ? block.index : 0];
      const Vector<uint8_t, kEach> codes = block.load(data);
      StateValues values;
      for (int i = 0; i < kEach; ++i) values[i] = block.has(i) ? book.values[codes[i]] * scale : 0;
      return values;
    }
  }

  // The map has 1 but not -1. So the scale keeps its sign, and the extreme value is stored exactly.
  __device__ float new_scale(StateBlock block, const StateValues& values) const {
    if constexpr (kFormat == Format::kStatic) return *new_scales;
    float scale = 0.0f;
    for (int i = 0; i < kEach; ++i) scale = farther(scale, values[i]);
    scale = lanes_reduce<kWarpSize>(scale, farther);
    if (lane_index() == 0) new_scales[block.index] = scale;
    return scale;
  }

  __device__ void store(StateBlock block, const StateValues& values, const Maps& maps,
                        bool squares) const {
    if constexpr (kFormat == Format::kFloats) {
      block.store(data, values);
    } else {
      const SearchTree<8>& tree = (squares ? maps.for_squares : maps.with_sign).tree;
      const float scale = new_scale(block, values);
      const float inverse = fabsf(scale) < 1e-37f ? 0.0f : 1.0f / scale;  // never infinite
      Vector<uint8_t, kEach> codes;
      for (int i = 0; i < kEach; ++i) {
        const int code = tree.nearest(values[i] * inverse);
        // The next step divides by this square's root, so only a true 0 may have code 0.
        codes[i] = squares && values[i] > 0.0f ? max(code, 1) : code;
      }
      block.store(data, codes);
    }
  }
};
