// Parallel loops on a thread pool that belongs to the caller.
//
// Loops nest: a thread that runs out of experts joins in the matmuls of one that is still running.
// Who computes what thus varies, so no kernel may let the order of a sum depend on how it is cut.
#pragma once

#include <functional>

#include "simd.h"

namespace moe {

class Threads {
 public:
  using Schedule = std::function<void(void (*)())>;

  // `schedule` may run its task at once, much later, or on this very thread.
  Threads(Int size, Schedule schedule) : size_(size), schedule_(std::move(schedule)) {}

  Int size() const { return size_; }

  // This thread, and those that have nothing to do right now.
  Int available() const;

  // body(i) for each i below `count`, started in order. It returns when all have ended.
  template <class Body>
  void for_each(Int count, const Body& body) const {
    if (count == 1) return body(0);
    run(count, std::cref(body));
  }

  // body(start, stop) on ranges that cover `rows`, each of which takes about `work` numbers.
  template <class Body>
  void for_ranges(Int rows, Int work, const Body& body) const {
    Int pieces = pieces_for(rows * work / kNumbersInAPiece, rows);
    for_each(pieces, [&](Int i) { body(rows * i / pieces, rows * (i + 1) / pieces); });
  }

  template <class Body>
  void for_rows(Int rows, Int work, const Body& body) const {
    for_ranges(rows, work, [&](Int start, Int stop) {
      for (Int i = start; i < stop; ++i) body(i);
    });
  }

 private:
  static constexpr Int kNumbersInAPiece = 1 << 13;  // Fewer do not repay waking a thread.

  Int pieces_for(Int worthwhile, Int rows) const {
    Int threads = worthwhile > 1 ? available() : 1;
    return threads > 1 ? std::min({worthwhile, rows, 4 * threads}) : 1;
  }

  void run(Int count, const std::function<void(Int)>& body) const;

  Int size_;
  Schedule schedule_;
};

}  // namespace moe
