// The one matrix product that every kernel uses.
#pragma once

#include "matrix.h"
#include "threads.h"

namespace moe {

enum Into { kOverwrite, kAdd };

// Each number of the result is one chain of multiply-adds in the order of the inner axis. So its
// bits depend neither on the other rows and columns nor on how the work is cut among threads.
struct Matmul {
  const Threads* threads;  // Null keeps the work on this thread.
  bool in_bfloat16;        // Whether operands are rounded to bfloat16. Sums are float32.

  // c = a b, or c += a b, where c is float32 and not transposed. `next` is a matrix that the caller
  // is about to need, which is fetched into the cache meanwhile.
  void operator()(const Matrix& c, const Matrix& a, const Matrix& b, Into into = kOverwrite,
                  const Matrix& next = {}) const;

  // The same for a packed b, whose product takes each group of a row of a in 8 bits.
  void by_packed(const Matrix& c, const Matrix& a, const Matrix& b, Into into) const;
};

}  // namespace moe
