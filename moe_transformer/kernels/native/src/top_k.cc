// Each token's k best experts.
#include <climits>

#include "kernel.h"

namespace moe {
namespace {

MOE_INLINE Ints larger(Ints a, Ints b) { return a < b ? b : a; }

MOE_INLINE int32_t largest(Ints v) {
  auto combine = [](Vec a, Vec b) { return Vec(larger(Ints(a), Ints(b))); };
  return Ints(reduce(Vec(v), combine))[0];
}

// scores [..., E] -> ids [..., K], as from lax.top_k: best first, and ties to the lower id.
MOE_KERNEL(top_k) {
  const Matrix scores = call.inputs[0].matrix();
  const Int k = call.outputs[0].shape.back(), vectors = ceil_div(scores.cols, kLanes);
  call.threads.for_ranges(scores.rows, (k + 1) * (scores.cols + 32), [&](Int start, Int stop) {
    // Ranks are integers in the total order of floats, NaNs included. An id that is taken or
    // beyond the row has the lowest rank, and loses any tie as its place is INT_MIN.
    std::vector<Ints> ranks(vectors), places(vectors);
    for (Int r = start; r < stop; ++r) {
      for (Int v = 0; v < vectors; ++v) {
        Ints bits = Ints(scores.load(r, v * kLanes)),
             real = lanes_between(0, scores.cols - v * kLanes);
        ranks[v] = real ? bits ^ (bits >> 31 & INT_MAX) : INT_MIN;
        places[v] = real ? -(lane_indices() + int32_t(v * kLanes)) : INT_MIN;
      }
      for (Int choice = 0; choice < k; ++choice) {
        Ints best = ranks[0], first = Ints{} + INT_MIN;
        for (Int v = 1; v < vectors; ++v) best = larger(best, ranks[v]);
        int32_t rank = largest(best);
        for (Int v = 0; v < vectors; ++v)
          first = ranks[v] == rank ? larger(first, places[v]) : first;
        int32_t place = largest(first);
        call.outputs[0].ints()[r * k + choice] = -place;
        Int v = -place / kLanes;
        ranks[v] = places[v] == place ? INT_MIN : ranks[v];
        places[v] = places[v] == place ? INT_MIN : places[v];
      }
    }
  });
}

}  // namespace
}  // namespace moe
