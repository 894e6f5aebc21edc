// What the kernels of attention's backward pass share.
//
// Each runs twice. For dQ, a block owns some queries and walks along the keys. For dK and dV it
// owns some keys and walks along the queries. No two blocks add to one result, so none needs an
// atomic, and the gradients are the same in every run.

#pragma once

#include <attention/attention.cuh>

#ifndef FOR_KEYS
#define FOR_KEYS true
#endif
constexpr bool kForKeys = FOR_KEYS;

// For each query: its log-sum-exp times log2(e), and the dot product of its rows of O and dO.
struct __align__(8) QueryTerms {
  float lse, delta;
};

struct Gradients {
  Heads<const Element> d_o;
  Heads<Element> d_q, d_k, d_v;
  QueryTerms* terms;
};

// Q and dO, or K and V. The first of two sides give the scores, and the second give dP.
struct Side {
  Rows<const Element> first, second;
};

// One block's work, if it owns kOwn rows and takes kOthers of the other side in a step.
template <int kOwn, int kOthers>
struct Walk {
  const Attention& a;
  const Gradients& g;
  Place place;       // its head is one of K if the block owns keys
  Head head;         // the first that uses them
  Span span;         // of the rows whose gradients are written. Keys that are not in use get zeros
  int begin, along;  // for each head: the first tile of the other side that counts, and how many do

  __device__ Walk(const Attention& a, const Gradients& g) : a(a), g(g) {
    const Sequences all_keys{a.keys.starts, nullptr, a.keys.batches, a.keys.rows};
    // Under a causal mask the first keys and the last queries take longest, so they start first.
    place = kForKeys ? Tiles{all_keys, a.heads / a.group, kOwn}[blockIdx.x]
                     : a.query_tiles(kOwn)[gridDim.x - 1 - blockIdx.x];
    head = a.head(place.batch, query_head(0));
    span = (kForKeys ? all_keys : a.queries)[place.batch];
    begin = kForKeys ? max(place.first - head.diagonal, 0) / kOthers : 0;
    const int end = kForKeys ? head.q.count : head.visible(place.first + kOwn - 1);
    along = place.first < own().first.count ? max(ceil_div(end, kOthers) - begin, 0) : 0;
  }

  __device__ int steps() const { return kForKeys ? along * a.group : along; }
  __device__ int member(int step) const { return kForKeys ? step / along : 0; }
  __device__ int query_head(int member) const {
    return kForKeys ? place.head * a.group + member : place.head;
  }
  __device__ int first_other(int step) const {
    return (begin + step - member(step) * along) * kOthers;
  }

  __device__ Side queries(int member) const {
    const Span span = a.queries[place.batch];
    return {a.q.rows(place.batch, query_head(member), span, a.dim),
            g.d_o.rows(place.batch, query_head(member), span, a.dim)};
  }
  __device__ Side own() const { return kForKeys ? Side{head.k, head.v} : queries(0); }
  __device__ Side other(int step) const {
    return kForKeys ? queries(member(step)) : Side{head.k, head.v};
  }

  // A query that does not exist, or sees no key, has an infinite lse here: its row of P is all 0.
  __device__ QueryTerms terms(int member, int query) const {
    if (query >= head.q.count) return {kInfinity, 0};
    return g.terms[head.first_row + size_t(member) * a.queries.rows + query];
  }

  __device__ bool sees(int own, int other) const {
    return kForKeys ? own < head.visible(other) : other < head.visible(own);
  }

  // dK and dV, or dQ.
  __device__ Rows<Element> first_result() const {
    return (kForKeys ? g.d_k : g.d_q).rows(place.batch, place.head, span, a.dim);
  }
  __device__ Rows<Element> second_result() const {
    return g.d_v.rows(place.batch, place.head, span, a.dim);
  }
};
