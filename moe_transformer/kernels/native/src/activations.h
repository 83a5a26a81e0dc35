// The experts' epilogue: from the products with x to the hidden units, and back.
#pragma once

#include "simd.h"

namespace moe {

// In the order of NATIVE_ACTIVATIONS in moe/native.py. Only the last has parameters.
enum Kind { kRelu, kGelu, kGeluTanh, kSilu, kRelu2, kClampedSwiglu };

struct Activation {
  Kind kind;
  float limit, alpha;
};

struct Activated {
  Vec value, slope;
};

MOE_INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + exp(-x)); }

MOE_INLINE Activated activate(Activation activation, Vec x) {
  switch (activation.kind) {
    case kRelu:
      return {max(x, Vec{}), x > 0.f ? splat(1) : Vec{}};
    case kRelu2:
      x = max(x, Vec{});
      return {x * x, 2.f * x};
    case kGelu: {  // Abramowitz and Stegun's 26.2.17 gives the normal tail to 7.5e-8.
      Vec density = 0.39894228f * exp(-0.5f * x * x), t = 1.f / (1.f + 0.2316419f * max(x, -x));
      Vec series = ((1.330274429f * t - 1.821255978f) * t + 1.781477937f) * t - 0.356563782f;
      Vec tail = density * t * (series * t + 0.319381530f), cdf = x < 0.f ? tail : 1.f - tail;
      return {x * cdf, cdf + x * density};
    }
    case kGeluTanh: {  // (1 + tanh(u)) / 2 is sigmoid(2 u).
      constexpr float kLinear = 2 * 0.79788456f, kCubic = kLinear * 0.044715f;
      Vec s = sigmoid(x * (kLinear + kCubic * x * x));
      return {x * s, s + x * s * (1.f - s) * (kLinear + 3 * kCubic * x * x)};
    }
    case kClampedSwiglu: {
      Vec g = x > activation.limit ? splat(activation.limit) : x, s = sigmoid(activation.alpha * g);
      return {g * s, x > activation.limit ? Vec{} : s + activation.alpha * g * s * (1.f - s)};
    }
    default: {
      Vec s = sigmoid(x);
      return {x * s, s + x * s * (1.f - s)};
    }
  }
}

// Hidden units, and their derivatives by x @ w_in and by x @ w_gate.
struct Units {
  Vec value, by_in, by_gate;
};

// Both passes get their units here, from the products with their biases.
MOE_INLINE Units hidden_units(Activation activation, bool gated, Vec in, Vec gate) {
  Activated a = activate(activation, gated ? gate : in);
  if (gated && activation.kind == kClampedSwiglu) {
    const Vec limit = splat(activation.limit);
    Vec up = (in > limit ? limit : in < -limit ? -limit : in) + 1.f;
    return {a.value * up, max(in, -in) > limit ? Vec{} : a.value, a.slope * up};
  }
  return gated ? Units{a.value * in, a.value, a.slope * in} : Units{a.value, a.slope, Vec{}};
}

}  // namespace moe
