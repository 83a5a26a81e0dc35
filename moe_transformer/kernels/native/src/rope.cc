// Rotary positions. Channel i of a head pairs with channel i + C/2.
#include "kernel.h"

namespace moe {
namespace {

// x [B, L, H, C], cos and sin [B, L, C/2] -> y. Option: 1, or -1 to turn back, as a gradient does.
MOE_KERNEL(rope) {
  const Int heads = call.inputs[0].shape[2], half = call.inputs[0].shape[3] / 2;
  call.threads.for_ranges(call.inputs[1].matrix().rows, 2 * heads * half, [&](Int start, Int stop) {
    const Matrix x = call.inputs[0].matrix(), y = call.outputs[0].matrix();
    const Matrix x1 = x.col_block(0, half), x2 = x.col_block(half, half);
    const Matrix y1 = y.col_block(0, half), y2 = y.col_block(half, half);
    const Matrix cosines = call.inputs[1].matrix(), sines = call.inputs[2].matrix();
    const float sign = call.options[0];
    for (Int token = start; token < stop; ++token) {
      for (Int r = token * heads; r < (token + 1) * heads; ++r) {
        for (Int c = 0; c < half; c += kLanes) {
          Vec cos = cosines.load(token, c), sin = sines.load(token, c) * sign;
          Vec first = x1.load(r, c), second = x2.load(r, c);
          y1.store(r, c, first * cos - second * sin);
          y2.store(r, c, first * sin + second * cos);
        }
      }
    }
  });
}

}  // namespace
}  // namespace moe
