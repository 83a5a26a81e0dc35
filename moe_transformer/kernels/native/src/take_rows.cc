// Rows of a table, by their ids.
#include "kernel.h"

namespace moe {
namespace {

// table [V, D], ids [...] -> y [..., D]. As in JAX, an id below 0 counts from the end, and one out
// of range reads the nearest row.
MOE_KERNEL(take_rows) {
  const Matrix table = call.inputs[0].matrix(), y = call.outputs[0].matrix();
  call.threads.for_rows(y.rows, y.cols, [&](Int r) {
    const Int id = call.inputs[1].ints()[r];
    const Int row = std::clamp<Int>(id < 0 ? id + table.rows : id, 0, table.rows - 1);
    for (Int c = 0; c < y.cols; c += kLanes) y.store(r, c, table.load(row, c));
  });
}

}  // namespace
}  // namespace moe
