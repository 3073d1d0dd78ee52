#pragma once

#include <array>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "accel/device_memory.hpp"
#include "accel/launcher.hpp"
#include "accel/nonblocking/driver_thread.hpp"
#include "base/error.hpp"

namespace wpl {

/// A ring of copies and atomic updates for one GPU that need no driver call. Thread-safe.
///
/// The host writes a job into the JobRing in pinned memory, and then stores `posted` with release.
/// Any kernel that is waiting in the library's device code claims the job (try_take_job), runs it,
/// fences, and stores the job's number in `done`. The host acquires `done` in order, and reuses a
/// slot only after that. So a waiting kernel runs the very copies that it waits for, even while the
/// driver is blocked. If jobs pile up or stall, the driver thread also launches a drain kernel. If
/// that launch is blocked behind a waiting kernel, no harm is done: that kernel runs the jobs.
///
/// The queue also tracks the library's launches on the application's streams, to tell when no
/// kernel can be waiting. Each stream has a mark: a word in which its kernels store their number.
class JobQueue {
 public:
  /// This calls the driver, so NonBlockingAccelerator's rule must not bind the caller. The driver
  /// thread must have stopped before the queue is destroyed.
  JobQueue(DeviceMemory& accelerator, std::unique_ptr<Launcher> launcher, Device device,
           DriverThread& driver_thread);

  [[nodiscard]] Launcher& launcher() const noexcept { return *launcher_; }
  [[nodiscard]] const on_gpu::JobQueue& handle() const noexcept { return handle_; }

  /// Returns the job's number, counting from 1, or 0 if the ring is full. Jobs run in any order.
  [[nodiscard]] std::uint64_t try_post(const on_gpu::Job& job);

  /// Returns the number up to which all jobs are done. Poll it: it also starts the drain kernels.
  [[nodiscard]] std::uint64_t retired() noexcept;

  /// Throws if the GPU is known to have failed, and has the driver thread check it again.
  void check();

  /// Has the driver thread make a call of the driver. If that throws, so does check().
  void call_later(std::function<void()> call);

  /// Has the driver thread copy with a copy engine. It then sets `has_copied`.
  void copy_later(const Copy& copy, std::shared_ptr<std::atomic<bool>> has_copied);

  /// Has the driver thread launch a kernel. `until_launched` is dropped once it has.
  template <class Arguments>
  void launch_later(Stream stream, const Arguments& arguments, unsigned blocks,
                    std::shared_ptr<void> until_launched) {
    call_later([this, stream, arguments, blocks, until = std::move(until_launched)] {
      launcher_->launch(stream, arguments, blocks);
    });
  }

  /// Held from begin_launch() until the launch is made. Otherwise two threads could launch on one
  /// stream out of order, and its mark would go backwards.
  struct StreamLock {
    std::shared_ptr<std::mutex> mutex;
    std::unique_lock<std::mutex> lock;
  };

  /// Numbers a launch on an application's stream. If all marks belong to streams that have work, it
  /// returns a null counter, and the queue is never quiet again.
  [[nodiscard]] LaunchCounter begin_launch(Stream stream, StreamLock& held);
  void undo_launch(const LaunchCounter& mark) noexcept;

  /// Declares that untracked kernels, such as the application's own, may wait from now on.
  void expect_untracked_waits() noexcept { has_untracked_waits_ = true; }

  /// Counts the graphs that hold the library's kernels, which may wait while the graph exists.
  void count_graphs(int change) noexcept { graphs_ += change; }

  /// True if no kernel that may wait is running or enqueued.
  [[nodiscard]] bool is_quiet() noexcept;

 private:
  struct DrainKernel {
    explicit DrainKernel(Launcher& launcher) : stream(launcher.create_stream(), {launcher}) {}

    OwnedStream stream;
    std::uint64_t launched = 0;
  };
  struct TrackedStream {
    std::size_t mark = 0;
    std::uint64_t launched = 0;
    std::shared_ptr<std::mutex> launching = std::make_shared<std::mutex>();
  };

  [[nodiscard]] TrackedStream* track(std::uint64_t stream);
  [[nodiscard]] bool has_caught_up(const TrackedStream& tracked) const noexcept;
  void drain_if_due();
  void drain(std::size_t which, unsigned blocks, Duration linger);

  DriverThread& driver_thread_;
  const std::unique_ptr<Launcher> launcher_;
  const std::unique_ptr<on_gpu::JobRing, PinnedDeleter> ring_;
  const ShareableMemory counters_;
  const on_gpu::JobQueue handle_;
  std::atomic<bool> has_untracked_waits_{false};
  std::atomic<int> graphs_{0};
  std::atomic<bool> is_checking_{false};

  std::mutex mutex_;
  std::uint64_t posted_ = 0;
  std::uint64_t retired_ = 0;
  Clock::time_point last_progress_;  ///< When the oldest unfinished job became the oldest.
  /// The ring's heartbeat when a job last retired. It changes while any kernel waits.
  std::uint64_t heartbeat_ = 0;
  std::array<DrainKernel, 2> drain_kernels_;        ///< Narrow and wide; they use marks 0 and 1.
  std::map<std::uint64_t, TrackedStream> streams_;  ///< By the id of their stream.
  const OwnedStream copy_stream_;
  std::optional<Error> failure_;
};

}  // namespace wpl
