// A matmul on its own, for dense and grouped projections and their gradients.
#include "dispatch.h"
#include "matmul.h"

namespace moe {
namespace {

// a, b -> c. Options: whether a is transposed, whether b is, and whether to multiply in bfloat16.
MOE_KERNEL(linear) {
  const Matrix a = call.inputs[0].matrix(), b = call.inputs[1].matrix();
  Matmul matmul{&call.threads, call.options[2] != 0};
  matmul(call.outputs[0].matrix(), call.options[0] ? a.t() : a, call.options[1] ? b.t() : b);
}

Matrix gathered(const Dispatch& dispatch, Int expert, const Array& tokens, Scratch& scratch) {
  Matrix rows = scratch.matrix(dispatch.load(expert), tokens.size(-1));
  dispatch.gather(tokens.matrix(), dispatch.start(expert), rows);
  return rows;
}

// x [T, I], ids [T, 1], w [E, I, O] -> y [T, O], and a workspace of that shape.
// Options: whether w is transposed, and whether to multiply in bfloat16.
MOE_KERNEL(grouped_linear) {
  const Dispatch dispatch(call.inputs[1], call.inputs[2].shape[0], call.threads);
  const Matmul matmul{&call.threads, call.options[1] != 0};
  const Matrix results = call.outputs[1].matrix();
  const std::vector<Int> experts = dispatch.by_load(1);
  call.threads.for_each(experts.size(), [&](Int turn) {
    Scratch scratch;
    const Int e = experts[turn];
    const Matrix x = gathered(dispatch, e, call.inputs[0], scratch), w = call.inputs[2].matrix(e);
    matmul(results.row_block(dispatch.start(e), x.rows), x, call.options[0] ? w.t() : w);
  });
  dispatch.combine(results, call.outputs[0].matrix());
}

// x [T, I], ids [T, 1], dy [T, O] -> dw [E, I, O]. Option: whether to multiply in bfloat16.
MOE_KERNEL(grouped_outer) {
  const Dispatch dispatch(call.inputs[1], call.outputs[0].shape[0], call.threads);
  const Matmul matmul{&call.threads, call.options[0] != 0};
  call.threads.for_each(call.outputs[0].shape[0], [&](Int e) {
    const Matrix dw = call.outputs[0].matrix(e);
    if (!dispatch.load(e)) return dw.fill_zeros();
    Scratch scratch;
    const Matrix x = gathered(dispatch, e, call.inputs[0], scratch);
    matmul(dw, x.t(), gathered(dispatch, e, call.inputs[2], scratch));
  });
}

}  // namespace
}  // namespace moe
