// The type of a kernel's data, chosen when it is compiled: -DELEMENT=__half, for example.

#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <base/basics.cuh>
#include <base/fp8.cuh>

#ifndef ELEMENT
#define ELEMENT float
#endif

using Element = ELEMENT;
