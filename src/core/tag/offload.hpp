// Tag offload, as in UCX: for a time, two GPUs match the messages of one direction of a pair
// themselves. This is all that the host's matching knows of it; gpu/peers/ does the work.
//
//   kInvite ->                        A receive on the GPU has found no unexpected message.
//          <- kOpened(first)          The sender's later messages are in the FIFO, from `first`.
//   kTakeBack ->                      The receiver's host needs the matching. This is optional.
//          <- kForwardedTag(ticket)   These two carry the tag and the bytes of a short message that
//          <- kForwarded(ticket)      was still in the FIFO. They spend no credit.
//          <- kResent(ticket)         The send with this ticket follows as an ordinary message.
//          <- kClosed(end)            The sender's later messages are ordinary ones again.
//
// The sender's frames keep their places among its messages, and come in the order of their tickets.
// So they bring all that the FIFO held, and the receiver takes each at once, even if it cannot
// reach its GPU. gpu/peers/eviction.hpp says how it avoids getting a message twice.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace wpl {

enum class OffloadStep : std::uint8_t {
  // The first four set a pair up. See gpu/peers/fifo_pair.hpp.
  kSendsOnGpu,
  kReceivesOnGpu,
  kMapped,
  kOffer,
  kInvite,
  kOpened,
  kTakeBack,
  kForwardedTag,
  kForwarded,
  kResent,
  kClosed,
};

/// The word of a kOffload frame.
struct OffloadWord {
  [[nodiscard]] std::uint64_t pack() const noexcept {
    return ticket << 16 | static_cast<std::uint8_t>(step);
  }
  [[nodiscard]] static OffloadWord unpack(std::uint64_t word) noexcept {
    return {static_cast<OffloadStep>(word & 0xff), word >> 16};
  }

  OffloadStep step;
  std::uint64_t ticket = 0;
};

/// Its members need the comm lock. Where they take a source, it may be WPL_ANY_SOURCE.
class TagOffload {
 public:
  /// True if the host may now start a tagged send to `peer`, or a receive from it. Otherwise it has
  /// begun to take the matching back, which needs no help from the peer's host.
  [[nodiscard]] virtual bool try_take_back(bool is_send, int peer) = 0;

  /// Takes back the sends to every peer, for good. True once that is done.
  [[nodiscard]] virtual bool try_stop() = 0;

  /// Whether messages from `source` may still come out of a FIFO, even if it is lost.
  [[nodiscard]] virtual bool may_evict(int source) const noexcept = 0;

  /// Throws Error if the frame breaks the protocol.
  virtual void take_frame(int peer, OffloadWord word, std::span<const std::byte> payload) = 0;

  /// Says that the RTS of a tagged message has come, which may be the one that kResent announced.
  virtual void on_rts(int peer) noexcept = 0;

 protected:
  ~TagOffload() = default;
};

}  // namespace wpl
