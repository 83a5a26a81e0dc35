// The softmax of each row, and its log-sum-exp, for routers and for the cross-entropy.
#include <cmath>

#include "kernel.h"

namespace moe {
namespace {

// body(z, r) for each row of the first input.
template <class Body>
void for_each_row(const Call& call, const Body& body) {
  const Matrix all = call.inputs[0].matrix();
  call.threads.for_ranges(all.rows, 2 * all.cols, [&](Int start, Int stop) {
    const Matrix z = all;
    for (Int r = start; r < stop; ++r) body(z, r);
  });
}

MOE_INLINE Vec logits(const Matrix& z, Int r, Int v) {
  if (v + kLanes <= z.cols) return load(z.row(r) + v);
  return lanes_between(0, z.cols - v) ? z.load(r, v) : splat(-INFINITY);
}

// z [..., V] -> log-sum-exp [...] and, if there is a second output, the softmax.
MOE_KERNEL(softmax_forward) {
  float* const log_totals = call.outputs[0].floats();
  const Matrix p = call.outputs.size() > 1 ? call.outputs[1].matrix() : Matrix{};
  for_each_row(call, [=](const Matrix& z, Int r) {
    Vec tops = logits(z, r, 0), totals{};
    for (Int v = kLanes; v < z.cols; v += kLanes) tops = max(tops, logits(z, r, v));
    float top = max_of(tops), shift = std::isinf(top) ? 0 : top;
    for (Int v = 0; v < z.cols; v += kLanes) {
      Vec weights = exp(logits(z, r, v) - shift);
      if (p.data) p.store(r, v, weights);
      totals += weights;
    }
    // As in JAX, an infinite logit makes the softmax NaN and the log-sum-exp infinite.
    float total = sum_of(totals), share = top == INFINITY ? NAN : 1 / total;
    for (Int v = 0; v < p.cols; v += kLanes) p.store(r, v, p.load(r, v) * share);
    log_totals[r] = top + std::log(total);
  });
}

// The softmax, its cotangent -> dz.
MOE_KERNEL(softmax_backward) {
  const Matrix dp = call.inputs[1].matrix(), dz = call.outputs[0].matrix();
  for_each_row(call, [=](const Matrix& p, Int r) {
    Vec dot{};
    for (Int v = 0; v < p.cols; v += kLanes) dot += p.load(r, v) * dp.load(r, v);
    float mean = sum_of(dot);
    for (Int v = 0; v < p.cols; v += kLanes) dz.store(r, v, p.load(r, v) * (dp.load(r, v) - mean));
  });
}

// z, its log-sum-exp, the cotangent of that -> dz. The softmax was not saved, and is made again.
MOE_KERNEL(logsumexp_backward) {
  const float *log_totals = call.inputs[1].floats(), *cotangents = call.inputs[2].floats();
  const Matrix dz = call.outputs[0].matrix();
  for_each_row(call, [=](const Matrix& z, Int r) {
    const float log_total = log_totals[r], cotangent = cotangents[r];
    for (Int v = 0; v < z.cols; v += kLanes) {
      dz.store(r, v, exp(z.load(r, v) - log_total) * cotangent);
    }
  });
}

}  // namespace
}  // namespace moe
