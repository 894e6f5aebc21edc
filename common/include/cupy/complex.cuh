// complex<T> under the name that kernels written for CuPy use. The type is CUDA's own.

#pragma once

#include <cuda/std/complex>

using cuda::std::complex;
