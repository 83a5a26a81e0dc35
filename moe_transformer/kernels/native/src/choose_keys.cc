// The keys that an indexer chooses for each query of sparse attention.
#include <climits>

#include "kernel.h"
#include "matmul.h"

namespace moe {
namespace {

// Larger for a better key: by its score in the total order of floats, and then the earlier slot.
Int rank_of(float score, Int slot) {
  int32_t bits;
  score += 0.f;  // -0 ties with 0.
  std::memcpy(&bits, &score, sizeof bits);
  return Int(bits ^ (bits >> 31 & INT_MAX)) * (Int(1) << 32) + (INT_MAX - slot);
}

// q [B, L, H, C], w [B, L, H], start, stop [B, L], keys [B, S, C] -> [B, L, K]: the slots whose
// sum over heads of w relu(q k) is largest, best first, and then -1. With a further input, which
// is a layer's number, the keys are [B, layers, S, C].
MOE_KERNEL(choose_keys) {
  const Array *in = call.inputs.data(), &slots = call.outputs[0];
  const Int length = in[0].size(-3), heads = in[0].size(-2), k = slots.size(-1);
  const Int all = in[4].size(-2);
  call.threads.for_rows(in[0].shape[0] * length, all * heads, [&](Int t) {
    const Int start = std::clamp<Int>(in[2].ints()[t], 0, all);
    const Int seen = std::clamp<Int>(in[3].ints()[t], start, all) - start;
    const Int layer = call.inputs.size() > 5 ? *in[5].ints() : 0;
    const Matrix keys = in[4].layer(t / length).matrix().row_block(layer * all + start, seen);
    const Matrix q = in[0].matrix().row_block(t * heads, heads);
    Scratch scratch;
    const Matrix products = scratch.matrix(heads, seen);
    if (seen) Matmul{&call.threads, false}(products, q, keys.t());
    std::vector<Int> ranks(seen);
    for (Int s = 0; s < seen; s += kLanes) {
      Vec sum{};
      for (Int h = 0; h < heads; ++h) {
        sum += in[1].floats()[t * heads + h] * max(products.load(h, s), Vec{});
      }
      for (Int i = s; i < std::min(s + kLanes, seen); ++i)
        ranks[i] = rank_of(sum[i - s], start + i);
    }
    const auto end = ranks.begin() + std::min(k, seen);
    std::nth_element(ranks.begin(), end, ranks.end(), std::greater<>());
    std::sort(ranks.begin(), end, std::greater<>());
    for (Int i = 0; i < k; ++i) {
      slots.ints()[t * k + i] = i < seen ? INT_MAX - (ranks[i] & INT_MAX) : -1;
    }
  });
}

}  // namespace
}  // namespace moe
