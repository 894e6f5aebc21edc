// The three types of a tensor-core product: Element (A and B), Sum, and Output (C).

#pragma once

#ifndef ELEMENT
#define ELEMENT __half
#endif

#include <element.cuh>

// Sums are 32 bits wide, whatever goes in.
template <typename T>
struct Widened {
  using Type = float;
};
template <>
struct Widened<int8_t> {
  using Type = int;
};
using Sum = Widened<Element>::Type;

#ifndef OUTPUT
#define OUTPUT Sum
#endif
using Output = OUTPUT;
