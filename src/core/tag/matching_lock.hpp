#pragma once

#include <optional>

#include "core/progress/engine.hpp"

namespace wpl {

/// Holds the comm lock at a time when the host has the matching of the sends to `peer`, or of the
/// receives from it. If the GPU has that, the constructor waits to take it back, and throws at the
/// timeout. A `timeout_us` of 0 or less stands for the comm's own.
class MatchingLock {
 public:
  MatchingLock(ProgressEngine& comm, bool is_send, int peer, std::int64_t timeout_us = 0)
      : lock_(std::in_place, comm) {
    if (comm.state().offload != nullptr) [[unlikely]] {
      take_back(comm, is_send, peer, timeout_us);
    }
  }

  /// For a probe, which has its own deadline: it waits only for a moment, and does not throw.
  struct Briefly {};
  MatchingLock(ProgressEngine& comm, int source, Briefly /*how*/);

  [[nodiscard]] bool has_matching() const noexcept { return has_matching_; }

 private:
  void take_back(ProgressEngine& comm, bool is_send, int peer, std::int64_t timeout_us);
  [[nodiscard]] bool try_take_back(ProgressEngine& comm, bool is_send, int peer, Duration patience);

  bool has_matching_ = true;
  bool has_changed_ = false;  ///< Another thread may have to be woken.
  std::optional<ProgressEngine::Lock> lock_;
};

/// Ends the offload of sends before the comm closes. A send that still found its FIFO open could
/// succeed after its receiver had stopped looking there. The caller holds no comm lock.
void stop_offload(ProgressEngine& comm) noexcept;

}  // namespace wpl
