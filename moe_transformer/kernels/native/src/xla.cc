// The one entry point that XLA calls, through its foreign function interface.
#include <new>

#include "kernel.h"
#include "xla/ffi/api/ffi.h"

namespace moe {
namespace {

namespace ffi = xla::ffi;

Array to_array(const ffi::AnyBuffer& buffer) {
  auto shape = buffer.dimensions();
  Format format = buffer.element_type() == ffi::BF16 ? Format::kBFloat16 : Format::kFloat32;
  return {buffer.untyped_data(), format, {shape.begin(), shape.end()}};
}

ffi::Error run(ffi::ThreadPool pool, std::string_view kernel, ffi::Span<const double> options,
               ffi::RemainingArgs inputs, ffi::RemainingRets outputs) {
  auto found = kernels().find(kernel);
  if (found == kernels().end()) {
    return ffi::Error::InvalidArgument("there is no native kernel " + std::string(kernel));
  }
  Threads threads(std::max<Int>(pool.num_threads(), 1),
                  [&](void (*task)()) { pool.Schedule([task] { task(); }); });
  Call call{{}, {}, {options.begin(), options.end()}, std::move(threads)};
  for (size_t i = 0; i < inputs.size(); ++i) {
    call.inputs.push_back(to_array(*inputs.get<ffi::AnyBuffer>(i)));
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    call.outputs.push_back(to_array(**outputs.get<ffi::AnyBuffer>(i)));
  }
  try {
    found->second(call);
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "no memory for the kernel " + std::string(kernel)};
  }
  return ffi::Error::Success();
}

}  // namespace
}  // namespace moe

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(moe_native, moe::run,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Attr<std::string_view>("kernel")
                                  .Attr<xla::ffi::Span<const double>>("options")
                                  .RemainingArgs()
                                  .RemainingRets());
#pragma GCC visibility pop
