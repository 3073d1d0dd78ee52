#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "base/error.hpp"
#include "core/frames.hpp"
#include "core/request.hpp"
#include "transport/link.hpp"

namespace wpl {

/// Flow control with one peer in one space. A message costs credit until it is received, so the
/// unexpected messages that a peer keeps for us never exceed its limit.
struct Flow {
  std::uint64_t credit = 0;      ///< What we may still send. Zero once the peer is lost.
  RequestList queued;            ///< Sends held back, which later ones must not overtake.
  std::uint64_t owed = 0;        ///< Credit that the peer has earned back and not been told of.
  std::uint64_t owed_limit = 0;  ///< How much of that is worth a frame.
  std::uint64_t held = 0;        ///< What the peer's unreceived messages cost.
};

struct Peer {
  Link* link = nullptr;
  const PathNames* paths = nullptr;
  bool has_control_waiting = false;  ///< In the Outbox. No message may overtake it.
  std::array<Flow, kSpaces> flows;
  std::uint64_t unexpected_limit_bytes = 0;  ///< The peer's own.
  std::uint64_t withdrawals_heard = 0;
  std::optional<Error> loss;

  [[nodiscard]] const char* eager_path(std::uint64_t bytes) const noexcept {
    return bytes <= WPL_MAX_INLINE_BYTES ? paths->with_header : paths->buffered;
  }
};

}  // namespace wpl
