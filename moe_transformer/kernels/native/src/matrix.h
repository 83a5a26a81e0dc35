// Views of matrices, and memory for temporary ones.
#pragma once

#include <memory>
#include <vector>

#include "formats.h"

namespace moe {

// Row-major numbers that belong to someone else, or their transpose. Of a packed matrix, only the
// sizes and `t` may be used.
struct Matrix {
  void* data = nullptr;
  Format format = Format::kFloat32;
  Int rows = 0, cols = 0;
  Int stride = 0;  // Numbers from one stored row to the next.
  bool transposed = false;

  bool is_packed() const { return block_bytes(format); }
  Int item_size() const { return moe::item_size(format); }
  Matrix t() const { return {data, format, cols, rows, stride, !transposed}; }

  // A block ends at the matrix's edge at the latest.
  Matrix block(Int row, Int col, Int height, Int width) const {
    Int offset = transposed ? col * stride + row : row * stride + col;
    Matrix part = *this;
    part.data = static_cast<char*>(data) + offset * item_size();
    part.rows = std::min(height, rows - row);
    part.cols = std::min(width, cols - col);
    return part;
  }
  Matrix row_block(Int row, Int height) const { return block(row, 0, height, cols); }
  Matrix col_block(Int col, Int width) const { return block(0, col, rows, width); }

  // The rest is for a matrix that is not transposed, and only `load` is for any format.
  float* row(Int i) const { return static_cast<float*>(data) + i * stride; }

  MOE_INLINE Vec load(Int i, Int j) const {
    return with_stored_type(format, [&](auto number) __attribute__((always_inline)) {
      return moe::load(static_cast<decltype(number)*>(data) + i * stride + j, cols - j);
    });
  }
  MOE_INLINE void store(Int i, Int j, Vec v) const { moe::store(row(i) + j, v, cols - j); }

  void fill_zeros() const {
    for (Int i = 0; i < rows; ++i) std::fill_n(row(i), cols, 0.f);
  }
};

// Float32 matrices that last as long as this object, which must be a local variable. Each thread
// keeps the memory for its next ones, so a kernel faults no pages in after its first call.
class Scratch {
 public:
  Scratch() : stack_(own_stack()), base_(stack_.used) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { stack_.used = base_; }

  // Rows are an odd number of cache lines apart, so that a column spreads over the cache's sets.
  Matrix matrix(Int rows, Int cols) {
    Int stride = (ceil_div(cols, kLine) | 1) * kLine;
    return {floats(rows * stride), Format::kFloat32, rows, cols, stride};
  }

  float* floats(Int count) {
    if (stack_.used == stack_.blocks.size()) stack_.blocks.emplace_back();
    Block& block = stack_.blocks[stack_.used++];
    if (Int lines = ceil_div(count, kLine); block.size < lines) {
      block.lines.reset(new Line[lines]);
      block.size = lines;
    }
    return reinterpret_cast<float*>(block.lines.get());
  }

 private:
  static constexpr Int kLine = 16;
  struct alignas(4 * kLine) Line {
    float numbers[kLine];
  };
  struct Block {
    std::unique_ptr<Line[]> lines;
    Int size = 0;
  };
  struct Stack {
    std::vector<Block> blocks;
    size_t used = 0;
  };
  static Stack& own_stack() {
    static thread_local Stack stack;
    return stack;
  }

  Stack& stack_;
  size_t base_;
};

}  // namespace moe
