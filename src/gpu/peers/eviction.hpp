#pragma once

#include "gpu/peers/ring_reader.hpp"
#include "gpu/port_resources.hpp"

namespace wpl {

/// Moves the unclaimed messages of this rank's FIFO to the host's matching, once each and in the
/// order of their tickets. Its members need the comm lock.
///
/// They come in two ways, and the first to bring a ticket counts. The sender forwards them in
/// frames, which serves a receiver that cannot reach its GPU. And the receiver reads its own ring,
/// again and again, which serves if the sender is blocked, stopped or lost. Only the sender's next
/// frame, or its loss, lets that pass a hole.
///
/// A receive on the GPU may claim a message after the sender has read it. So if the gate has been
/// open, a forwarded message only reserves its place in the order of arrival. The first read of the
/// ring after the gate has closed then settles which of those messages are left.
class Eviction {
 public:
  Eviction(PortResources& port, int peer, const on_gpu::Fifo* fifo, PinnedArena& arena)
      : comm_(port.comm()), peer_(peer), fifo_(fifo), reader_(port.job_queue(), arena) {}

  void start(std::uint64_t first_ticket) noexcept { so_far_ = {.next = first_ticket}; }
  void on_gate_opened() noexcept { so_far_.is_settled = false; }

  /// Takes one of the sender's frames after kOpened. Throws Error if it breaks the protocol.
  void take_frame(OffloadWord word, std::span<const std::byte> payload);

  /// An RTS that follows a kResent is the message of that ticket.
  void on_rts() noexcept { so_far_.next += so_far_.resent == so_far_.next ? 1 : 0; }

  /// For when the gate is closed. True if it did anything.
  bool poll();

  /// Ends without the GPU, once the sender is lost.
  void give_up();

  [[nodiscard]] bool has_sender_closed() const noexcept { return so_far_.has_sender_closed; }

  /// Whether the host may start receives from the peer.
  [[nodiscard]] bool is_settled() const noexcept { return so_far_.is_settled; }

  /// Whether it has evicted what it could of all that the FIFO held when the gate closed.
  [[nodiscard]] bool has_looked() const noexcept { return so_far_.has_looked; }

  /// Whether no more will come out of the FIFO.
  [[nodiscard]] bool is_done() const noexcept {
    return so_far_.is_settled && (so_far_.has_sender_closed || so_far_.is_exhausted);
  }

  [[nodiscard]] RingReader& reader() noexcept { return reader_; }
  [[nodiscard]] const RingReader& reader() const noexcept { return reader_; }

 private:
  struct Unsettled {
    std::uint64_t ticket;
    std::uint64_t place;
    std::uint64_t tag;
    std::vector<std::byte> message;
  };

  /// The state of one offload.
  struct Progress {
    std::uint64_t next = 0;                    ///< The tickets below this are done with.
    std::optional<std::uint64_t> resent = {};  ///< The ticket of the latest kResent.
    std::optional<std::uint64_t> tag = {};     ///< That of the kForwarded which comes next.
    std::uint64_t forwarded = 0;               ///< How many of those have come.
    bool is_settled = true;
    bool has_looked = false;
    bool has_sender_closed = false;
    bool is_exhausted = false;  ///< All has been evicted that a lost sender left.
    Clock::time_point next_read = {};
    std::vector<Unsettled> unsettled = {};
  };

  void take_forwarded(std::uint64_t ticket, std::span<const std::byte> message);
  void settle();
  void take_entries();

  Comm& comm_;
  const int peer_;
  const on_gpu::Fifo* const fifo_;
  RingReader reader_;
  Progress so_far_;
};

}  // namespace wpl
