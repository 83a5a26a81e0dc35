// A matmul on its own, for dense projections and their gradients.
#include "kernel.h"
#include "matmul.h"

namespace moe {
namespace {

// a, b -> c. Options: whether a is transposed, whether b is, and whether to multiply in bfloat16.
// A third input says which of the matrices stacked in b to take.
MOE_KERNEL(linear) {
  const auto& in = call.inputs;
  Matrix a = in[0].matrix(), b = in.size() > 2 ? in[1].matrix(*in[2].ints()) : in[1].matrix();
  Matmul matmul{&call.threads, call.options[2] != 0};
  matmul(call.outputs[0].matrix(), call.options[0] ? a.t() : a, call.options[1] ? b.t() : b);
}

}  // namespace
}  // namespace moe
