#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>

#include "base/error.hpp"
#include "core/counters.hpp"
#include "core/frames.hpp"
#include "core/request.hpp"
#include "sys/secret.hpp"
#include "transport/link.hpp"
#include "transport/peer_mapping.hpp"

namespace wpl {

/// Credit-based flow control with one peer in one space. A message holds credit until it is
/// received, so our messages in the peer's unexpected queue never exceed its limit.
struct Flow {
  std::uint64_t credit = 0;      ///< What we may still send. Zero once the peer is lost.
  RequestList queued;            ///< Sends held back, which later ones must not overtake.
  std::uint64_t owed = 0;        ///< Credit that the peer has earned back and not been told of.
  std::uint64_t owed_limit = 0;  ///< A kCredit frame is sent once `owed` reaches this.
  std::uint64_t held = 0;        ///< What the peer's unreceived messages cost.

  /// One past the number of the latest message that the application has received or probed.
  std::uint64_t seen = 0;

  /// How long the first queued send has lacked credit. Once `kStalled`, each goes as an unpaid RTS.
  enum class Shortage : std::uint8_t { kNone, kSeen, kStalled } shortage = Shortage::kNone;
  std::uint32_t waiting_sends = 0;  ///< Sends that are queued, or whose RTS is unpaid.
  std::uint32_t unpaid_held = 0;    ///< How many unpaid RTS frames of the peer's we hold.
  /// Sends with an unpaid RTS, which the peer is to prefetch once we have paid.
  RequestList payable;
};

/// The longest eager message that a link may carry to a rank with this limit.
[[nodiscard]] inline std::uint64_t longest_eager_bytes(
    const Link& link, std::uint64_t unexpected_limit_bytes) noexcept {
  return std::min<std::uint64_t>(link.traits.frame_bytes, unexpected_limit_bytes / 4);
}

[[nodiscard]] inline std::string explain_full_link(int peer) {
  return fmt::format("the link is full, because rank {} is not calling the library", peer);
}

struct Peer {
  Link* link = nullptr;
  std::uint32_t eager_limit_bytes = 0;
  int machine = 0;        ///< The lowest of the ranks that share its memory.
  bool is_local = false;  ///< It is reached by shared memory.
  bool contacted = false;
  bool is_strict = false;
  /// The Outbox holds a frame for it, which no message may overtake.
  bool has_control_waiting = false;
  std::array<Flow, kSpaces> flows;
  std::uint64_t unexpected_limit_bytes = 0;  ///< The peer's WARPLINE_UNEXPECTED_LIMIT.
  std::uint64_t withdrawals_heard = 0;
  std::optional<Error> loss;
  Secret process;
  Ticket fd_server{};
  Counters counters;
  const Error* why_no_rdma = nullptr;  ///< It is set for a remote peer that no mover reaches.

  [[nodiscard]] MemoryOwner as_owner() const noexcept { return {process, fd_server}; }

  /// Whether the peer, whose rank is `rank`, has withdrawn a send whose kWithdraw has yet to
  /// arrive.
  [[nodiscard]] bool has_unheard_withdrawals(int rank) const noexcept {
    return link->withdrawals(rank) > withdrawals_heard;
  }

  [[nodiscard]] std::string explain_lack_of_credit(int rank) const {
    return fmt::format(
        "flow control holds it back, because rank {} has yet to receive earlier messages that fill "
        "its WARPLINE_UNEXPECTED_LIMIT of {}",
        rank, format_bytes(unexpected_limit_bytes));
  }

  /// Says why the link has not taken a frame for the peer, whose rank is `rank`.
  [[nodiscard]] std::string explain_unsent(int rank) const {
    return link->is_connected(rank)
               ? explain_full_link(rank)
               : fmt::format("the connection to rank {} is still being made", rank);
  }

  [[nodiscard]] const char* eager_path(std::uint64_t bytes) const noexcept {
    return bytes <= WPL_MAX_INLINE_BYTES ? link->traits.inline_path : link->traits.buffered_path;
  }
};

}  // namespace wpl
