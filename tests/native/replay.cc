// Runs recorded kernel calls without XLA, so that any build can be tested, for another CPU too.
//
// usage: replay THREADS < calls > outputs. The input is what `encode` in test_builds.py writes.
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <thread>

#include "kernel.h"

using moe::Int;

extern "C" bool moe_self_test();

namespace {

void read(void* data, Int bytes) {
  if (bytes && std::fread(data, bytes, 1, stdin) != 1) std::exit(2);
}

template <class T>
T next() {
  T value;
  read(&value, sizeof value);
  return value;
}

// Each array has an allocation of its exact size, for AddressSanitizer. It starts as NaN.
moe::Array next_array(std::vector<std::vector<char>>& memory) {
  const Int item_bytes = next<Int>();
  Int bytes = item_bytes;
  moe::Array array{nullptr, {}, std::vector<Int>(next<Int>())};
  for (Int& size : array.shape) bytes *= size = next<Int>();
  array.format = moe::format_of(item_bytes, array.shape.empty() ? 1 : array.shape.back());
  array.data = memory.emplace_back(bytes, char(0xff)).data();
  return array;
}

}  // namespace

int main(int, char** arguments) {
  if (!moe_self_test()) return 3;
  std::mutex mutex;
  std::vector<std::thread> started;
  const Int size = std::atoi(arguments[1]);
  moe::Threads threads(size, [&](void (*task)()) {
    if (size == 2) return task();  // XLA's pool does this when its queue is full.
    std::lock_guard<std::mutex> lock(mutex);
    started.emplace_back(task);
  });
  for (Int calls = next<Int>(); calls > 0; --calls) {
    std::string name(next<Int>(), ' ');
    read(name.data(), name.size());
    moe::Call call{{}, {}, std::vector<double>(next<Int>()), threads};
    for (double& option : call.options) option = next<double>();
    std::vector<std::vector<char>> inputs, outputs;
    for (Int count = next<Int>(); count > 0; --count) {
      call.inputs.push_back(next_array(inputs));
      read(inputs.back().data(), inputs.back().size());
    }
    for (Int count = next<Int>(); count > 0; --count) call.outputs.push_back(next_array(outputs));
    moe::kernels().at(name)(call);
    for (const auto& output : outputs) std::fwrite(output.data(), 1, output.size(), stdout);
    for (std::thread& thread : started) thread.join();
    started.clear();
  }
}
