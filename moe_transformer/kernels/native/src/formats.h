// How an array's numbers are stored. moe_transformer/core/weights.py has the same table.
#pragma once

#include "simd.h"

namespace moe {

enum class Format { kFloat32, kBFloat16 };

// Calls `f` with a number of the type that a format stores, so that it can pick a template.
template <typename F>
MOE_INLINE auto with_stored_type(Format format, F f) {
  switch (format) {
    case Format::kBFloat16:
      return f(BFloat16{});
    case Format::kFloat32:
      break;
  }
  return f(float{});
}

inline Int item_size(Format format) {
  return with_stored_type(format, [](auto number) -> Int { return sizeof(number); });
}

}  // namespace moe
