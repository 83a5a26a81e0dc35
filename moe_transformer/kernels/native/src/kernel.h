// What a kernel is given, and the table of kernels. Python checks shapes and dtypes beforehand.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "matrix.h"
#include "threads.h"

namespace moe {

// A row-major array of numbers in some format, or of int32.
struct Array {
  void* data;
  Format format;
  std::vector<Int> shape;

  float* floats() const { return static_cast<float*>(data); }
  int32_t* ints() const { return static_cast<int32_t*>(data); }

  // All axes but the last become the rows. A packed array must be one matrix.
  Matrix matrix() const {
    if (block_bytes(format)) return packed(0);
    Int rows = 1;
    for (size_t axis = 0; axis + 1 < shape.size(); ++axis) rows *= shape[axis];
    return {data, format, rows, shape.back(), shape.back()};
  }

  // [i] of an array [N, rows, cols].
  Matrix matrix(Int i) const {
    return block_bytes(format) ? packed(i) : matrix().row_block(i * shape[1], shape[1]);
  }

  Matrix packed(Int i) const {
    char* start = static_cast<char*>(data) + i * size(-3) * size(-2) * size(-1);
    return {start, format, size(-2) * kGroup, size(-3) * kTileColumns};
  }

  // [i], whatever the other axes are.
  Array layer(Int i) const {
    Int bytes = block_bytes(format) ? 1 : item_size(format);
    for (size_t axis = 1; axis < shape.size(); ++axis) bytes *= shape[axis];
    return {static_cast<char*>(data) + i * bytes, format, {shape.begin() + 1, shape.end()}};
  }

  // The size of an axis, counted from the end: -1 is the last.
  Int size(Int axis) const { return shape.end()[axis]; }

  // [b, :, h] of an array [..., L, H, C], where b counts through the leading axes.
  Matrix head(Int b, Int h) const {
    Int length = size(-3), width = size(-2) * size(-1);
    Matrix all{data, format, (b + 1) * length, width, width};
    return all.block(b * length, h * size(-1), length, size(-1));
  }
};

// Outputs hold garbage when a kernel starts.
struct Call {
  std::vector<Array> inputs, outputs;
  std::vector<double> options;
  Threads threads;
};

using Kernel = void (*)(const Call&);

inline std::map<std::string, Kernel, std::less<>>& kernels() {
  static std::map<std::string, Kernel, std::less<>> table;
  return table;
}

// Defines a kernel under the name by which Python calls it.
#define MOE_KERNEL(name)                                      \
  void name(const Call& call);                                \
  const Kernel name##_registered = kernels()[#name] = (name); \
  void name(const Call& call)

}  // namespace moe
