#pragma once

#include <future>
#include <memory>
#include <thread>

#include "accel/nonblocking/accelerator.hpp"

namespace wpl::coll {

/// A stream of the library's own, on which a thread that holds the comm lock launches kernels. If
/// that thread must not call the driver, the driver thread makes the calls. It needs the comm lock.
class PrivateStream {
 public:
  /// The constructor and the destructor call the driver, so the caller holds no comm lock. The
  /// destructor waits for the kernels.
  PrivateStream(NonBlockingAccelerator& gpu, Device device);
  ~PrivateStream();
  PrivateStream(const PrivateStream&) = delete;
  PrivateStream& operator=(const PrivateStream&) = delete;

  [[nodiscard]] const Launcher& launcher() const noexcept { return *launcher_; }

  /// Calls launch(launcher, stream), now or later. Its failure becomes the stream's.
  template <class Launch>
  void run(const Launch& launch) noexcept {
    try {
      if (JobQueue* const job_queue = deferring_job_queue()) {
        job_queue->call_later(
            [this, launch, held = launches_] { launch(*launcher_, stream_.get()); });
      } else {
        launch(*launcher_, stream_.get());
      }
    } catch (...) {
      failure_ = current_error();
    }
  }

  [[nodiscard]] bool has_launched_all() const noexcept { return launches_.use_count() == 1; }

  /// Asks the driver whether the GPU has failed. The answer may take another call.
  void check() noexcept;

  /// As check(), for a caller on which a waiting kernel depends. Another thread asks the driver,
  /// which may block for as long as that kernel runs.
  void check_aside() noexcept;

  /// Once it is set, no kernel on the stream can be expected to signal its end.
  [[nodiscard]] const std::optional<Error>& failure() const noexcept { return failure_; }

 private:
  /// Returns the queue through which to call the driver, or null if this thread may call it itself.
  [[nodiscard]] JobQueue* deferring_job_queue() const noexcept;

  NonBlockingAccelerator& gpu_;
  const Device device_;
  const std::unique_ptr<Launcher> launcher_;
  const OwnedStream stream_;
  /// Each launch that waits for the driver thread holds a copy, and the destructor waits for them.
  const std::shared_ptr<int> launches_ = std::make_shared<int>();
  std::optional<Error> failure_;
  std::future<void> verdict_;
  std::thread checker_;
};

}  // namespace wpl::coll
