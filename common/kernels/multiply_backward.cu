// The backward pass of c = a b, where b was repeated for each row of a:
//
//   da = dc b      element by element
//   db = Σ dc a    down each column
//
// Both come from one pass over dc. With one row, nothing was repeated, and the sum has one term.
// A thread takes rows p, p + parts and so on, and sum_rows.cu adds the parts.

#include "base/any_vector.cuh"
#include "base/element.cuh"

#ifndef OUTPUT
#define OUTPUT Element
#endif
#ifndef WIDTH
#define WIDTH (16 / sizeof(Element))
#endif
#ifndef SCALAR
#define SCALAR false  // whether b has one number for each matrix, and not one for each column
#endif

constexpr int kThreads = 256, kWidth = WIDTH;
constexpr int kSums = SCALAR ? 1 : kWidth;  // for each thread

using Sum = Either<kSameType<Element, double>, double, float>;
using Values = Vector<Element, kWidth>;

// a, dc and da are (batches, rows, cols), b is (batches, cols), and db is (batches, parts, cols).
// With SCALAR, cols is kWidth, and b and db have 1 in its place. If da or db is not wanted, it is
// null, and so is the factor that only it needs.
extern "C" __global__ void __launch_bounds__(kThreads)
    multiply_backward(const Element* __restrict__ a, const Element* __restrict__ b,
                      const Element* __restrict__ dc, Element* __restrict__ da,
                      OUTPUT* __restrict__ db, int64_t batches, int64_t rows, int64_t cols,
                      int64_t parts) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x, step = parts * cols;
  const int64_t batch = index * kWidth / step, first = index * kWidth % step;
  if (batch >= batches) return;

  Vector<Element, kSums> factors = {};
  if (da) factors = load_vector<kSums>(b + (SCALAR ? batch : batch * cols + first % cols));
  Sum sums[kSums] = {};
  const int64_t end = (batch + 1) * rows * cols;
#pragma unroll 4
  for (int64_t at = batch * rows * cols + first; at < end; at += step) {
    const Values gradients = load_vector<kWidth>(dc + at);
    const Values values = db ? load_vector<kWidth>(a + at) : Values{};
    Values results;
    for (int i = 0; i < kWidth; ++i) {
      results[i] = Sum(gradients[i]) * Sum(factors[i % kSums]);
      sums[i % kSums] += Sum(gradients[i]) * Sum(values[i]);
    }
    if (da) store_any_vector(da + at, results);
  }

  Vector<OUTPUT, kSums> rounded;
  for (int i = 0; i < kSums; ++i) rounded[i] = sums[i];
  if (db) store_any_vector(db + index * kSums, rounded);
}
