// RMSNorm: y = x / sqrt(mean(x^2) + epsilon) * scale. Option: epsilon.
#include <cmath>

#include "kernel.h"

namespace moe {
namespace {

MOE_INLINE float inverse_rms(const Matrix& x, Int r, float epsilon) {
  Vec squares{};
  for (Int d = 0; d < x.cols; d += kLanes) squares += x.load(r, d) * x.load(r, d);
  return 1 / std::sqrt(sum_of(squares) / x.cols + epsilon);
}

// x [..., D], scale [D] -> y.
MOE_KERNEL(rms_norm_forward) {
  const Matrix all = call.inputs[0].matrix();
  call.threads.for_ranges(all.rows, all.cols, [&](Int start, Int stop) {
    const Matrix x = all, scale = call.inputs[1].matrix(), y = call.outputs[0].matrix();
    for (Int r = start; r < stop; ++r) {
      float inverse = inverse_rms(x, r, call.options[0]);
      for (Int d = 0; d < x.cols; d += kLanes) {
        y.store(r, d, x.load(r, d) * (inverse * scale.load(0, d)));
      }
    }
  });
}

// x, scale, dy -> dx, and dscale [P, D] for each of P pieces of the rows, which Python adds up.
MOE_KERNEL(rms_norm_backward) {
  const Int pieces = call.outputs[1].shape[0];
  call.threads.for_each(pieces, [&](Int piece) {
    const Matrix x = call.inputs[0].matrix(), scale = call.inputs[1].matrix();
    const Matrix dy = call.inputs[2].matrix(), dx = call.outputs[0].matrix();
    const Matrix dscale = call.outputs[1].matrix().row_block(piece, 1);
    dscale.fill_zeros();
    for (Int r = x.rows * piece / pieces; r < x.rows * (piece + 1) / pieces; ++r) {
      Vec dot{};
      for (Int d = 0; d < x.cols; d += kLanes) {
        dot += dy.load(r, d) * scale.load(0, d) * x.load(r, d);
      }
      float inverse = inverse_rms(x, r, call.options[0]), mean = sum_of(dot) * inverse / x.cols;
      for (Int d = 0; d < x.cols; d += kLanes) {
        Vec normed = x.load(r, d) * inverse, own = dy.load(r, d);
        dx.store(r, d, (own * scale.load(0, d) - normed * mean) * inverse);
        dscale.store(0, d, dscale.load(0, d) + own * normed);
      }
    }
  });
}

}  // namespace
}  // namespace moe
