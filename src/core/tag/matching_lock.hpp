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

  void changed_nothing() noexcept { lock_->changed_nothing(); }

 private:
  void take_back(ProgressEngine& comm, bool is_send, int peer, std::int64_t timeout_us);

  std::optional<ProgressEngine::Lock> lock_;
};

/// Ends the offload of sends before the comm closes. A send that still found its FIFO open could
/// succeed after its receiver had stopped looking there. The caller holds no comm lock.
void stop_offload(ProgressEngine& comm) noexcept;

}  // namespace wpl
