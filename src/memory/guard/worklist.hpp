#pragma once

#include <array>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "base/error.hpp"
#include "memory/accelerator.hpp"
#include "memory/guard/deputy.hpp"
#include "memory/launcher.hpp"

namespace wpl {

/// Copies for one GPU that need no call of its driver. Any of the library's waits on that GPU does
/// them. So does a sweeper, a kernel that the deputy launches when they pile up, and on which
/// nothing depends while a wait is there. Thread-safe.
class Worklist {
 public:
  /// Calls the driver.
  Worklist(Accelerator& accelerator, Device device, Deputy& deputy);
  Worklist(const Worklist&) = delete;
  Worklist& operator=(const Worklist&) = delete;
  /// The deputy must have stopped.
  ~Worklist();

  [[nodiscard]] Launcher& launcher() const noexcept { return *launcher_; }
  [[nodiscard]] const on_gpu::Worklist& handle() const noexcept { return handle_; }

  /// Jobs may run in any order. Returns how many have now been posted, or 0 if there is no room.
  [[nodiscard]] std::uint64_t try_post(const on_gpu::Job& job);

  /// So many of the first jobs are done. It must be called for them to be.
  [[nodiscard]] std::uint64_t retired() noexcept;

  /// Throws if the GPU is known to have failed, and has the deputy look again.
  void check();

  /// Has the deputy make a call of the driver. If that throws, so does check().
  void call_later(std::function<void()> call);

  /// The same for a launch.
  void launch_later(Stream stream, const SingleLaunch& launch,
                    std::shared_ptr<void> until_launched);

  /// For a launch on a stream of the application's. Null once there are too many streams. `turn` is
  /// held until it is launched, so that a stream's marks only go up.
  [[nodiscard]] Mark begin_launch(Stream stream, std::unique_lock<std::mutex>& turn);
  void undo_launch(const Mark& mark) noexcept;

  /// From now on, graphs or the application's kernels may wait at any time.
  void expect_strangers() noexcept { has_strangers_ = true; }

  /// No wait is under way or enqueued.
  [[nodiscard]] bool is_quiet() noexcept;

 private:
  struct Sweeper {
    Stream stream = nullptr;
    std::uint64_t launched = 0;
  };
  struct Line {
    std::size_t mark = 0;
    std::uint64_t launched = 0;
    std::mutex launching;
  };

  void release() noexcept;
  void sweep_if_due();
  void sweep(std::size_t which, unsigned blocks, Duration linger);

  Accelerator& accelerator_;
  const Device device_;
  Deputy& deputy_;
  const std::unique_ptr<Launcher> launcher_;
  Allocation counters_;
  on_gpu::Worklist handle_{};
  std::atomic<bool> has_strangers_{false};
  std::atomic<bool> is_checking_{false};

  std::mutex mutex_;
  std::uint64_t posted_ = 0;
  std::uint64_t retired_ = 0;
  Clock::time_point moved_;  ///< When the oldest job became that.
  std::uint64_t heartbeat_ = 0;
  std::array<Sweeper, 2> sweepers_;  ///< A narrow and a wide one. They have the first marks.
  std::map<std::uint64_t, Line> lines_;
  std::optional<Error> failure_;
};

}  // namespace wpl
