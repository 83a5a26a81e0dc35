// How an array's numbers are stored. moe_transformer/core/weights.py has the same table.
#pragma once

#include "simd.h"

namespace moe {

enum class Format { kFloat32, kBFloat16, kInt8, kInt4, kMxFp4 };

// A packed matrix is blocks of so many inputs by so many outputs. packed.h reads them.
constexpr Int kGroup = 32, kTileColumns = 16;

constexpr std::pair<Format, Int> kBlockBytes[] = {
    {Format::kInt8, 544}, {Format::kInt4, 304}, {Format::kMxFp4, 272}};

// 0 if the format is not packed.
constexpr Int block_bytes(Format format) {
  for (auto [each, bytes] : kBlockBytes) {
    if (each == format) return bytes;
  }
  return 0;
}

// That of an array with so many bytes in an item, and so many items on its last axis.
inline Format format_of(Int item_bytes, Int last_axis) {
  for (auto [format, bytes] : kBlockBytes) {
    if (item_bytes == 1 && last_axis == bytes) return format;
  }
  return item_bytes == 2 ? Format::kBFloat16 : Format::kFloat32;
}

// Calls `f` with a number of the type that a format of floats stores, so it can pick a template.
template <typename F>
MOE_INLINE auto with_stored_type(Format format, F f) {
  return format == Format::kBFloat16 ? f(BFloat16{}) : f(float{});
}

inline Int item_size(Format format) {
  return with_stored_type(format, [](auto number) -> Int { return sizeof(number); });
}

}  // namespace moe
