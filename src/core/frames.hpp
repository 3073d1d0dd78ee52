// The frames that the ranks of a comm exchange over a link. kWireVersion covers them.
//
// An eager message is one kMessage frame. Any other is a rendezvous:
//
//   kRts ->                         the receiver reads the sender's buffer with a mover,
//           <- kCts, kData... ->    or has the sender stream it, or does both,
//           <- kCts, kWritten ->    or has the sender write it with a mover;
//           <- kFin                 and this ends the send, unless it was withdrawn.
//
// An eager message or an RTS spends credit. A sender that has long had none sends an unpaid RTS
// instead, so that a receive can match a send that is behind the messages which hold the credit.
// When credit returns, kPay spends it on the sends that would have been eager, and the receiver
// then prefetches them without waiting for a receive.
//
// When strict mode forbids the path that is left, the side that finds out appends the reason, as
// text, to its kRts, kWritten or kFin. The receiver always ends the rendezvous with kFin.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>
#include <vector>

#include "base/error.hpp"
#include "transport/mover.hpp"

namespace wpl {

/// Tags, ordering and credit are separate in each space.
enum Space : std::uint8_t { kUserSpace, kChannelSpace, kCollectiveSpace, kStreamCollectiveSpace };
inline constexpr std::size_t kSpaces = 4;

[[nodiscard]] constexpr bool is_collective(Space space) { return space >= kCollectiveSpace; }

/// Each kind before kCts stands for kSpaces values, one for each space: see in_space().
enum FrameKind : std::uint8_t {
  kMessage = 0,         ///< Word: the tag. Payload: the message.
  kRts = 4,             ///< Word: the tag. Payload: an Rts, and the source's description.
  kCredit = 8,          ///< Word: bytes of credit given back.
  kArgumentCheck = 12,  ///< Word: a collective's number. Payload: see coll/argument_check.hpp.
  kGaveUp = 16,         ///< Word: a collective's number. Payload: see CollectiveOrder::describe.
  kCts = 20,            ///< Word: the send's id. Payload: a Cts, and any destination's description.
  kData = 21,           ///< Word: the receive's id. Payload: the message's next bytes.
  kFin = 22,            ///< Word: the send's id. Payload: a Fin.
  kCancel = 23,         ///< Word: the send's id. Asks for a kFin if the RTS is still unmatched.
  kWithdraw = 24,       ///< Word: the send's id. Its buffer is gone. Any payload asks for a kFin.
  kWritten = 25,        ///< Word: the receive's id. Answers a kCts for a write or for no bytes.
  // The next four serve software RMA; see rma/wire.hpp. A request's word is its slot.
  kPut = 26,
  kGet = 27,
  kUpdate = 28,
  kAnswer = 29,
  kPay = 30,     ///< Word: the send's id. Payload: a Payment.
  kOffload = 31  ///< Word: an OffloadStep, and its operand. See tag/offload.hpp.
};

[[nodiscard]] constexpr std::uint8_t in_space(FrameKind kind, Space space) {
  return static_cast<std::uint8_t>(kind + std::uint8_t{space});
}

/// The credit that a message costs beyond its bytes: about the memory that queueing it takes.
inline constexpr std::uint64_t kMessageOverheadBytes = 128;

/// The most sends to one peer, in one space, that may be waiting for credit or for room. With the
/// longest frame of an unpaid RTS, it bounds what a receiver keeps for those.
inline constexpr std::uint32_t kMostWaitingSends = 1U << 20;
inline constexpr std::size_t kLongestUnpaidFrameBytes = 512;

struct Rts {
  std::uint64_t id;
  std::uint64_t bytes;
  std::uint16_t refused;  ///< The reason follows, and the receive is to fail with it.
  std::uint16_t unpaid;   ///< It has spent no credit, so the receiver may not yet prefetch it.
  MoverId mover;
  std::uint8_t direct;  ///< The mover is to be used if it can be.
  std::uint8_t
      may_prefetch;  ///< Credit covers the bytes, so the receiver may fetch them unmatched.
  std::uint8_t on_gpu;

  [[nodiscard]] std::uint64_t cost(std::uint64_t frame_bytes) const noexcept {
    return kMessageOverheadBytes + frame_bytes + (may_prefetch != 0 ? bytes : 0);
  }
};
static_assert(sizeof(Rts) == 24);

struct Payment {
  std::uint64_t cost;
  std::uint64_t space;
};
static_assert(sizeof(Payment) == 16);

struct RtsPiece {
  std::uint64_t address;
  std::uint64_t bytes;
};
static_assert(sizeof(RtsPiece) == 16);

/// Clear to send: it starts the stream or the write from the beginning. An `id` of 0 stops it
/// instead, and the RTS is unmatched again. A `bytes` of 0 asks for a kWritten at once.
struct Cts {
  std::uint64_t id;
  std::uint64_t bytes;
};
static_assert(sizeof(Cts) == 16);

/// How the bytes that a link carried got from and to their buffers.
enum class StagingKind : std::uint8_t { kHostOnly, kStaged, kGdrcopy };

struct Fin {
  wpl_status status;
  MoverId mover;  ///< The mover that did most of the work, if any.
  StagingKind staging_kind;
  std::uint16_t unused;
};
static_assert(sizeof(Fin) == 8);

/// Copies the start of a payload, so that the peer cannot change it after it has been checked.
template <class Body>
[[nodiscard]] Body read_body(std::span<const std::byte> payload) {
  if (payload.size() < sizeof(Body)) {
    throw Error(WPL_ERR_PROTOCOL, "a frame that is too short");
  }
  Body body;
  std::memcpy(&body, payload.data(), sizeof body);
  return body;
}

/// The limit on an error's text in a frame: more than any needs, and less than any frame holds.
inline constexpr std::size_t kLongestRefusalBytes = 1000;

inline void append_refusal(std::vector<std::byte>& payload, const Error& refusal) {
  const std::string_view text = std::string_view(refusal.what()).substr(0, kLongestRefusalBytes);
  const std::span<const std::byte> bytes = std::as_bytes(std::span(text));
  payload.insert(payload.end(), bytes.begin(), bytes.end());
}

[[nodiscard]] inline Error read_refusal(std::span<const std::byte> text) {
  return {WPL_ERR_UNSUPPORTED, "{}",
          std::string_view(reinterpret_cast<const char*>(text.data()),
                           std::min(text.size(), kLongestRefusalBytes))};
}

}  // namespace wpl
