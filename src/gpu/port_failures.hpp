#pragma once

#include <optional>
#include <string>

#include "accel/kernel.hpp"
#include "core/comm.hpp"

namespace wpl {

/// Keeps the failures of operations that streams and kernels started, which no call is there to
/// return. While one is unread, the comm refuses each enqueue, and closing it reports the failure.
///
/// The GPU and the host both record a failure by a compare-and-swap from 0, on the words `unread`
/// and `failure` of PortControl, so the first one wins. Only read() clears them. The host keeps the
/// text of its own failures here. The members need the comm lock, unless they say otherwise.
class PortFailures {
 public:
  PortFailures(Comm& comm, on_gpu::PortControl& control) : comm_(comm), control_(control) {}

  /// Records a failure, unless one is unread. `operation` is like "send to rank 1 with tag 7".
  /// `is_refused` says that the operation only held the place of a call which returned `why`.
  void note(const std::string& operation, const Error& why, bool is_refused = false);

  /// Keeps the latest error CQE, to explain the firings that it ends.
  void note_nic_failure(const Error& why) { nic_failure_ = why; }

  /// Says why the GPU itself ended an operation.
  [[nodiscard]] Error explain(const on_gpu::Failure& failure) const;

  /// Returns the first unread failure, or else the first since the last call with `clear`. All
  /// failures so far then count as read. With `skips_refused`, that of a refused call is not
  /// returned.
  [[nodiscard]] std::optional<Error> read(bool clear, bool skips_refused);

  /// Needs no comm lock.
  [[nodiscard]] bool has_unread() const noexcept {
    return std::atomic_ref(control_.unread).load(std::memory_order_relaxed) != 0;
  }
  void throw_unread();
  [[nodiscard]] std::optional<Error> unread_at_closing();

  /// Writes to stderr a failure that no call has returned for a second.
  void tend(Clock::time_point now);

 private:
  /// What note() has kept for one of the two words.
  struct Known {
    Error error;
    bool is_refused;
  };

  [[nodiscard]] std::optional<Error> describe(on_gpu::Word word, const std::optional<Known>& known,
                                              bool skips_refused = false) const;

  Comm& comm_;
  on_gpu::PortControl& control_;
  std::optional<Known> first_;
  std::optional<Known> unread_;
  std::optional<Error> nic_failure_;
  bool is_reported_ = false;  ///< A call has returned the unread failure, or stderr has it.
  std::optional<Deadline> report_deadline_;
};

}  // namespace wpl
