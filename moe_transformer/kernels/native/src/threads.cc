// Open loops stand on one list, from which the pool's threads take a turn at a time.
//
// A loop's owner takes turns too, and waits only for those that another thread has begun. So a
// loop ends even if the pool never runs a helper, and there is no barrier to deadlock in.
#include "threads.h"

#include <atomic>
#include <chrono>
#include <new>
#include <thread>

namespace moe {
namespace {

// How long a helper waits for another loop before it gives its thread back.
constexpr std::chrono::microseconds kLinger(100);

struct Loop {
  const std::function<void(Int)>& body;
  Int count, depth;
  Int begun = 0;
  Loop* next = nullptr;
  std::atomic<Int> ended{0};
  std::atomic<bool> out_of_memory{false};
};

// None has a destructor, as a helper may still be running when the process exits.
std::atomic<Loop*> oldest{nullptr};
std::atomic<bool> locked{false};
std::atomic<Int> helpers{0}, working{0};
thread_local Int depth = 0;  // How many loops this thread is inside.

// Waits are too short to sleep in, unless the thread that we wait for has lost its core.
void relax(Int& spins) {
  if (++spins % 256 == 0) std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

struct ListLock {
  ListLock() {
    for (Int spins = 0; locked.load() || locked.exchange(true);) relax(spins);
  }
  ~ListLock() { locked.store(false, std::memory_order_release); }
};

void open(Loop& loop) {
  ListLock lock;
  Loop* last = oldest;
  if (!last) return oldest.store(&loop);
  while (last->next) last = last->next;
  last->next = &loop;
}

// Runs one turn, if there is one. A thread that owns a loop takes only its turns and those of
// deeper loops, which are short.
bool take_turn(const Loop* own) {
  if (!oldest) return false;
  Loop* loop;
  Int turn;
  {
    ListLock lock;
    Loop* before = nullptr;
    for (loop = oldest; loop && own && loop != own && loop->depth <= own->depth;) {
      before = std::exchange(loop, loop->next);
    }
    if (!loop) return false;
    turn = loop->begun++;
    if (loop->begun == loop->count && before) before->next = loop->next;
    if (loop->begun == loop->count && !before) oldest = loop->next;
  }
  Int outer = std::exchange(depth, loop->depth + 1);
  working += outer == 0;
  try {
    loop->body(turn);
  } catch (const std::bad_alloc&) {
    loop->out_of_memory = true;
  }
  working -= outer == 0;
  depth = outer;
  ++loop->ended;  // Its owner may now destroy it.
  return true;
}

void help() {
  using Clock = std::chrono::steady_clock;
  Int spins = 0;
  for (auto last_turn = Clock::now(); Clock::now() - last_turn < kLinger; relax(spins)) {
    while (take_turn(nullptr)) last_turn = Clock::now();
  }
  --helpers;
}

}  // namespace

Int Threads::available() const { return std::max<Int>(size_ - working + (depth > 0), 1); }

void Threads::run(Int count, const std::function<void(Int)>& body) const {
  if (count == 0) return;
  Loop loop{body, count, depth};
  open(loop);
  for (Int wanted = std::min(size_, count + working) - 1 - helpers; wanted > 0; --wanted) {
    ++helpers;
    schedule_(help);
  }
  for (Int spins = 0; loop.ended < count;) {
    if (!take_turn(&loop)) relax(spins);
  }
  if (loop.out_of_memory) throw std::bad_alloc();
}

}  // namespace moe
