#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "core/sleeper.hpp"

namespace wpl {

class Comm;

/// Drives the comms that have operations in flight and no caller. It starts with the first such
/// comm, sleeps while nothing happens, and hands a comm back as soon as it is not needed, since the
/// owner's calls take a lock meanwhile.
class ProgressThread {
 public:
  ProgressThread() = default;
  ProgressThread(const ProgressThread&) = delete;
  ProgressThread& operator=(const ProgressThread&) = delete;
  ~ProgressThread();

  /// Cheap if it has the comm already. Throws if the thread cannot be started.
  void adopt(Comm& comm);

  /// Returns once the thread has let go of the comm.
  void forget(Comm& comm) noexcept;

 private:
  void start();
  void run() noexcept;
  [[nodiscard]] bool take_up_wanted();
  void serve();
  void release_unneeded(bool all_quiet);

  std::mutex mutex_;
  std::condition_variable served_changed_;
  std::vector<Comm*> wanted_;
  std::vector<Comm*> served_;  ///< Those in whose gate the thread is a guest. Only it writes this.
  bool stopping_ = false;
  std::atomic<bool> changed_{false};
  Sleeper sleeper_;
  std::thread thread_;
};

}  // namespace wpl
