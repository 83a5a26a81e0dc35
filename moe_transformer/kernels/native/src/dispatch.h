// Moves tokens to their experts and back. An assignment is one of a token's K choices.
#pragma once

#include <numeric>

#include "kernel.h"

namespace moe {

// The assignments, sorted by expert into rows. One whose id names no expert has no row.
class Dispatch {
 public:
  Dispatch(const Array& ids_TxK, Int experts, const Threads& threads)
      : threads_(threads),
        k_(ids_TxK.shape[1]),
        starts_(experts + 1),
        rows_(ids_TxK.shape[0] * k_, -1) {
    const int32_t* ids = ids_TxK.ints();
    auto has_expert = [&](size_t n) { return 0 <= ids[n] && ids[n] < experts; };
    for (size_t n = 0; n < rows_.size(); ++n) {
      if (has_expert(n)) ++starts_[ids[n] + 1];
    }
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    assignments_.resize(starts_.back());
    std::vector<Int> next = starts_;
    for (size_t n = 0; n < rows_.size(); ++n) {
      if (has_expert(n)) assignments_[rows_[n] = next[ids[n]]++] = n;
    }
  }

  Int start(Int expert) const { return starts_[expert]; }
  Int load(Int expert) const { return starts_[expert + 1] - starts_[expert]; }
  Int rows() const { return starts_.back(); }
  Int assignment(Int row) const { return assignments_[row]; }

  // The experts with at least `least` rows. The busiest come first, so that threads end together.
  std::vector<Int> by_load(Int least) const {
    std::vector<Int> experts;
    for (size_t e = 0; e + 1 < starts_.size(); ++e) {
      if (load(e) >= least) experts.push_back(e);
    }
    std::sort(experts.begin(), experts.end(), [&](Int a, Int b) { return load(a) > load(b); });
    return experts;
  }

  // Copies the tokens of the rows from `first` on.
  void gather(const Matrix& tokens_TxD, Int first, const Matrix& out_RxD) const {
    threads_.for_ranges(out_RxD.rows, out_RxD.cols, [&](Int start, Int stop) {
      const Matrix from = tokens_TxD, to = out_RxD;
      for (Int r = start; r < stop; ++r) {
        Int token = assignment(first + r) / k_;
        Matrix later = from.row_block(assignment(first + std::min(r + kAhead, stop - 1)) / k_, 1);
        for (Int d = 0; d < to.cols; d += kLanes) {
          __builtin_prefetch(later.col_block(d, 1).data, 0, 2);
          to.store(r, d, from.load(token, d));
        }
      }
    });
  }

  // Adds up each token's rows, in the order of its choices.
  void combine(const Matrix& rows_NxD, const Matrix& out_TxD) const {
    threads_.for_ranges(out_TxD.rows, out_TxD.cols * k_, [&](Int start, Int stop) {
      const Matrix from = rows_NxD, to = out_TxD;
      for (Int t = start; t < stop; ++t) {
        const Int *own = &rows_[t * k_], *later = &rows_[std::min(t + 2, stop - 1) * k_];
        for (Int d = 0; d < to.cols; d += kLanes) {
          Vec sum{};
          for (Int k = 0; k < k_; ++k) {
            __builtin_prefetch(from.row(std::max<Int>(later[k], 0)) + d, 0, 2);
            if (own[k] >= 0) sum += from.load(own[k], d);
          }
          to.store(t, d, sum);
        }
      }
    });
  }

 private:
  static constexpr Int kAhead = 4;  // The hardware cannot guess which rows come next.

  const Threads& threads_;
  Int k_;
  std::vector<Int> starts_, rows_, assignments_;
};

}  // namespace moe
