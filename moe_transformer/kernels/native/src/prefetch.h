// Fetches a matrix into the second-level cache bit by bit. All at once would stall the core.
#pragma once

#include "matrix.h"

namespace moe {

constexpr Int kCacheLine = 64, kStripBytes = 4 * kCacheLine;

MOE_INLINE void prefetch(const void* p) { __builtin_prefetch(p, 0, 2); }

// So many rows of kStripBytes. The micro-kernel can walk it with two registers.
struct Strip {
  const char* start;
  Int stride, rows;
};

class Prefetch {
 public:
  Prefetch() = default;

  explicit Prefetch(const Matrix& m) : start_(static_cast<const char*>(m.data)) {
    const Matrix stored = m.transposed ? m.t() : m;
    rows_ = std::max<Int>(stored.rows, 0);
    bytes_ = stored.cols * m.item_size();
    stride_ = stored.stride * m.item_size();
    if (bytes_ == stride_) {  // It is one run of memory.
      rows_ = ceil_div(rows_ * bytes_, kStripBytes);
      bytes_ = stride_ = kStripBytes;
    }
  }

  bool is_done() const { return rows_ == 0 || offset_ >= bytes_; }

  // Hands over the next part, of at most so many rows.
  Strip take(Int most) {
    if (is_done()) return {};
    Strip strip{start_ + row_ * stride_ + offset_, stride_, std::min(most, rows_ - row_)};
    if ((row_ += strip.rows) == rows_) {
      row_ = 0;
      offset_ += kStripBytes;
    }
    return strip;
  }

  // Fetches the next part now, for a caller that is waiting on memory anyway.
  MOE_INLINE void fetch(Int bytes) {
    const Strip strip = take(ceil_div(bytes, kStripBytes));
    for (Int r = 0; r < strip.rows; ++r) {
      for (Int i = 0; i < kStripBytes; i += kCacheLine)
        prefetch(strip.start + r * strip.stride + i);
    }
  }

 private:
  const char* start_ = nullptr;
  Int rows_ = 0, bytes_ = 0, stride_ = 0, row_ = 0, offset_ = 0;
};

}  // namespace moe
