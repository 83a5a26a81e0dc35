// Checks the matmul and exp against plain C++. The user's compiler and CPU may be ones we never
// saw.
#include <cmath>

#include "matmul.h"

extern "C" __attribute__((visibility("default"))) bool moe_self_test() {
  using namespace moe;
  constexpr Int kCols = 71, kDepth = 37;
  for (int variant = 0; variant < 16; ++variant) {
    Scratch scratch;
    // Small whole numbers, whose products and sums are exact in any precision and order.
    auto operand = [&](Int rows, Int cols, bool transposed) {
      Matrix m = transposed ? scratch.matrix(cols, rows) : scratch.matrix(rows, cols);
      for (Int i = 0; i < m.rows * m.stride; ++i) m.row(0)[i] = i * i % 13 - 6;
      return transposed ? m.t() : m;
    };
    auto at = [](const Matrix& m, Int i, Int j) { return *m.block(i, j, 1, 1).row(0); };
    Matrix c = scratch.matrix(variant & 1 ? 3 : 20, kCols);
    Matrix a = operand(c.rows, kDepth, variant & 2), b = operand(kDepth, kCols, variant & 4);
    Matmul{nullptr, (variant & 8) != 0}(c, a, b);
    for (Int i = 0; i < c.rows * kCols; ++i) {
      float sum = 0;
      for (Int k = 0; k < kDepth; ++k) sum += at(a, i / kCols, k) * at(b, k, i % kCols);
      if (sum != at(c, i / kCols, i % kCols)) return false;
    }
  }
  for (volatile float x = -20; x < 20; x = x + 0.3f) {
    if (!(std::abs(moe::exp(splat(x))[0] / std::exp(x) - 1) < 1e-6f)) return false;
  }
  return true;
}
