// A matmul on its own, for dense projections and their gradients.
#include "kernel.h"
#include "matmul.h"

namespace moe {
namespace {

// a, b -> c. Options: whether a is transposed, whether b is, and whether to multiply in bfloat16.
MOE_KERNEL(linear) {
  Matrix a = call.inputs[0].matrix(), b = call.inputs[1].matrix();
  Matmul matmul{&call.threads, call.options[2] != 0};
  matmul(call.outputs[0].matrix(), call.options[0] ? a.t() : a, call.options[1] ? b.t() : b);
}

}  // namespace
}  // namespace moe
