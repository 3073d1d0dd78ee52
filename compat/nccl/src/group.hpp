#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "launch.hpp"

namespace warpline::nccl {

/// A call that waits for other ranks or for the GPU, and that a group therefore puts off.
struct Job {
  /// The jobs of one handle run in order. Those of different handles run at once, on a thread each,
  /// since they may be ranks of one comm.
  const Handle* handle;

  /// If `cancellation` is set, the group has failed for that reason, and the job only cleans up.
  std::function<void(const std::optional<Error>& cancellation)> run;
};

/// What one thread has called between ncclGroupStart and the outermost ncclGroupEnd. That call
/// makes the comms and windows, launches the operations, and then closes comms.
class Group {
 public:
  [[nodiscard]] static bool is_open() noexcept { return depth != 0; }
  static void start() noexcept { ++depth; }
  static void end();

  /// Ends a level, if one is open, of a group that has been spoilt.
  static void end_without_launch() noexcept;

  /// Makes the open group fail at its end, having launched nothing.
  static void spoil(const Error& why) noexcept;

  /// The calling thread's batch, which is empty unless a group is open.
  [[nodiscard]] static Batch& batch() noexcept { return own().batch_; }

  /// These two run the job at once unless a group is open. A closing job is never cancelled.
  static void run_before_launch(Job job);
  static void run_after_launch(Job job);

 private:
  [[nodiscard]] static Group& own() noexcept;
  void finish();

  // It is apart from the rest, so that a call outside a group reads only this word.
  static inline thread_local constinit int depth = 0;  // NOLINT(readability-identifier-naming)

  Batch batch_;
  std::vector<Job> before_launch_;
  std::vector<Job> after_launch_;
  std::optional<Error> failure_;
};

/// As guarded(), for a call that a group would put off. Its failure is the group's too.
template <class Body>
ncclResult_t guarded_in_group(const char* call, Body body) noexcept {
  try {
    body();
    return ncclSuccess;
  } catch (...) {
    const Error error = current_error();
    Group::spoil(error);
    return report(call, error);
  }
}

}  // namespace warpline::nccl
