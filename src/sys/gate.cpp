#include "sys/gate.hpp"

#include <linux/membarrier.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "sys/cpu.hpp"

namespace wpl {
namespace {

long membarrier(int command) { return ::syscall(SYS_membarrier, command, 0, 0); }

bool has_membarrier() {
  const long commands = membarrier(MEMBARRIER_CMD_QUERY);
  return commands > 0 && (commands & MEMBARRIER_CMD_PRIVATE_EXPEDITED) != 0;
}

/// Registering takes milliseconds in a process with threads, so it waits for the first guest.
void fence_other_threads() {
  if (membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED) != 0 &&
      (membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED) != 0 ||
       membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED) != 0)) {
    // Forbidden since the gate was made, by a sandbox. No store stays buffered this long.
    ::usleep(1000);
  }
}

}  // namespace

Gate::Gate(bool shared) : always_locked_(shared || !has_membarrier()) {
  guests_.store(always_locked_ ? 1 : 0, std::memory_order_relaxed);
}

void Gate::lock_in_turn() {
  constexpr int kSpins = 200;  // Some microseconds.
  for (int i = 0; i < kSpins && contenders_.load(std::memory_order_relaxed) != 0; ++i) {
    relax_cpu();
  }
  if (contenders_.load(std::memory_order_relaxed) != 0) {
    ::sched_yield();  // It is asleep, or wants this processor.
  }
  if (mutex_.try_lock()) {
    return;
  }
  ++contenders_;
  bool locked = false;
  for (int i = 0; i < kSpins && !locked; ++i) {
    relax_cpu();
    locked = mutex_.try_lock();
  }
  if (!locked) {
    mutex_.lock();
  }
  --contenders_;
}

void Gate::admit_guest() noexcept {
  guests_.fetch_add(1);
  if (always_locked_) {
    return;
  }
  fence_other_threads();
  while (inside_.load(std::memory_order_acquire)) {
    ::sched_yield();
  }
}

}  // namespace wpl
