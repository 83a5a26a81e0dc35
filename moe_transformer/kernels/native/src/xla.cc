// The one entry point that XLA calls, through its foreign function interface.
#include <new>

#include "kernel.h"
#include "xla/ffi/api/ffi.h"

namespace moe {
namespace {

namespace ffi = xla::ffi;

Array to_array(const ffi::AnyBuffer& buffer) {
  auto shape = buffer.dimensions();
  Format format = format_of(ffi::ByteWidth(buffer.element_type()), shape.size() ? shape.back() : 1);
  return {buffer.untyped_data(), format, {shape.begin(), shape.end()}};
}

// The inputs that are `stacked` have a first axis over layers. The last inputs say which to take.
ffi::Error run(ffi::ThreadPool pool, std::string_view kernel, ffi::Span<const double> options,
               ffi::Span<const int64_t> stacked, ffi::RemainingArgs inputs,
               ffi::RemainingRets outputs) {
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
  const size_t count = inputs.size() - stacked.size();
  for (size_t i = 0; i < stacked.size(); ++i) {
    Array& array = call.inputs[stacked[i]];
    array = array.layer(*call.inputs[count + i].ints());
  }
  call.inputs.resize(count);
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
                                  .Attr<xla::ffi::Span<const int64_t>>("stacked")
                                  .RemainingArgs()
                                  .RemainingRets());
#pragma GCC visibility pop
