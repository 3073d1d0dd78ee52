#pragma once

#include <atomic>
#include <mutex>

namespace wpl {

/// A lock that costs its one owner two plain stores, for as long as there are no guests.
///
/// An atomic read-modify-write on every call would wait for the previous message's stores to drain,
/// which halves the message rate. So the cost falls on the guest: it announces itself, has the
/// kernel run a memory barrier on the process's other threads (membarrier), and waits for the owner
/// to leave. While there are guests, everybody takes the mutex.
class Gate {
 public:
  /// A `shared` gate has any number of owners, and so always takes the mutex.
  explicit Gate(bool shared);

  /// The owner's way in while there are no guests. On false, call lock().
  [[nodiscard]] bool try_slip_in() noexcept {
    inside_.store(true, std::memory_order_relaxed);
    std::atomic_signal_fence(std::memory_order_seq_cst);  // admit_guest's membarrier hardens it.
    // Acquires dismiss_guest's release.
    if (guests_.load(std::memory_order_acquire) == 0) [[likely]] {
      return true;
    }
    slip_out();
    return false;
  }

  /// Released to admit_guest's acquire.
  void slip_out() noexcept { inside_.store(false, std::memory_order_release); }

  void lock() {
    takes_turns_.load(std::memory_order_relaxed) ? lock_in_turn() : mutex_.lock();
    ++locked_by_this_thread;
  }
  void unlock() noexcept {
    --locked_by_this_thread;
    mutex_.unlock();
  }

  /// For a gate whose guest spins, and would take a plain mutex back before a sleeper could wake.
  void take_turns() noexcept { takes_turns_ = true; }

  /// Whether the calling thread is inside some gate by lock().
  [[nodiscard]] static bool is_any_locked_here() noexcept { return locked_by_this_thread != 0; }

  /// Lets the calling thread, which must be outside, use lock() until it is dismissed.
  void admit_guest() noexcept;
  void dismiss_guest() noexcept { guests_.fetch_sub(1, std::memory_order_release); }

 private:
  void lock_in_turn();

  // NOLINTNEXTLINE(readability-identifier-naming)
  static inline thread_local int locked_by_this_thread = 0;

  std::atomic<bool> inside_{false};
  std::atomic<bool> takes_turns_{false};
  std::atomic<int> contenders_{0};
  std::atomic<int> guests_;
  const bool always_locked_;
  std::mutex mutex_;
};

}  // namespace wpl
