#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "error.hpp"
#include "queues.hpp"

namespace mp {

/// Does a NIC's job: its thread answers the GPU's bells and counts completions while the
/// application is elsewhere. It is also the one way to the queues, and keeps their first failure.
class Proxy {
 public:
  Proxy(wpl_comm* comm, Queues queues);
  Proxy(const Proxy&) = delete;
  Proxy& operator=(const Proxy&) = delete;
  ~Proxy() { stop(); }

  /// Calls `use` with the queues, even after a failure. It makes no call of CUDA that can block.
  template <class Use>
  auto look(Use use) {
    const Turn turn(*this);
    try {
      return use(queues_);
    } catch (const Failure& failure) {
      note(failure.cause);
      throw Broken();
    }
  }

  /// The same, but not after a failure.
  template <class Use>
  auto change(Use use) {
    return look([&](Queues& queues) {
      if (is_broken_) {
        throw Broken();
      }
      rouse();
      return use(queues);
    });
  }

  /// Does the thread's work for a short while, which saves handing over. False if it has not come.
  [[nodiscard]] bool try_hasten(const Queues::Awaited& awaited);

  /// Reports the first failure, and aborts the comm, which ends all waits here and at the peers.
  [[noreturn]] void fail(const std::string& cause);

  /// From now on, nothing starts and no failure is noticed. The queues' buffers remain.
  void stop() noexcept;

 private:
  using Clock = std::chrono::steady_clock;

  /// The application's hold on the mutex. The thread stands back, since a mutex is not fair.
  class Turn {
   public:
    explicit Turn(Proxy& proxy) : proxy_(proxy) {
      proxy.is_wanted_ = true;
      proxy.mutex_.lock();
    }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() {
      proxy_.mutex_.unlock();
      proxy_.is_wanted_ = false;
    }

   private:
    Proxy& proxy_;
  };

  void rouse();
  void note(const std::string& cause);
  void run() noexcept;
  void serve(std::unique_lock<std::mutex>& lock);

  wpl_comm* const comm_;
  std::atomic<bool> is_wanted_{false};
  std::mutex mutex_;
  std::condition_variable roused_;
  Queues queues_;
  Clock::time_point last_active_;
  Clock::time_point next_port_check_;
  bool is_broken_ = false;
  bool is_stopping_ = false;
  std::thread thread_;
};

}  // namespace mp
