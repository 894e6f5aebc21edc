// The three types of a tensor-core product: Element (A and B), Sum (accumulators), Output (C).

#pragma once

#ifndef ELEMENT
#define ELEMENT __half
#endif

#include <base/element.cuh>

// Accumulators are 32 bits wide, unless doubles go in.
constexpr bool kIntegers = kSameType<Element, int8_t> || kSameType<Element, uint8_t> ||
                           kSameType<Element, short> || kSameType<Element, int>;
using Sum = Either<kIntegers, int, Either<kSameType<Element, double>, double, float>>;

#ifndef OUTPUT
#define OUTPUT Sum
#endif
using Output = OUTPUT;
