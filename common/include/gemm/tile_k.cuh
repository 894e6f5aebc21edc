// How much of K a tensor-core rung takes in one step: a row of 128 bytes.

#pragma once

#include <base/swizzle.cuh>
#include <gemm/tensor_types.cuh>

constexpr int kTileK = kRowBytes / sizeof(Element);
