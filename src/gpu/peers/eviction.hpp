#pragma once

#include <optional>
#include <vector>

#include "gpu/peers/urgent_copy.hpp"
#include "gpu/port_resources.hpp"

namespace wpl {

/// Moves the unclaimed messages of a FIFO to the host's matching, in the order of their tickets,
/// once no receive on the GPU looks there any more. Its members need the comm lock.
///
/// Only a short message lies whole in the FIFO. Any other ticket is a hole, for which the sender
/// may send an ordinary message. So eviction stops at a hole until the sender has said that it may
/// pass. Until the sender has closed its gate, more may come, and the ring is read again and again.
class Eviction {
 public:
  Eviction(PortResources& port, int peer, const on_gpu::Fifo* fifo, PinnedArena& arena);

  void start(std::uint64_t first_ticket) noexcept;

  /// Takes the word of a sender that has closed its gate, and has sent again all that it will of
  /// the tickets below this one. True once those are all evicted.
  [[nodiscard]] bool try_pass(std::uint64_t ticket) noexcept;

  /// True if it did anything.
  bool poll();

  /// Whether all has been evicted that a lost sender left.
  [[nodiscard]] bool is_exhausted() const noexcept { return is_final_ && tickets_.empty(); }

  /// Whether it has evicted what it could of all that the FIFO held at the start.
  [[nodiscard]] bool has_looked() const noexcept { return has_looked_ || is_exhausted(); }

  [[nodiscard]] bool is_copying() const noexcept { return reading_ != Reading::kNothing; }
  [[nodiscard]] bool is_quiet() noexcept { return copy_.is_idle(); }

 private:
  enum class Reading { kNothing, kRing, kMessage };

  struct Ticket {
    std::uint64_t number;
    std::optional<std::uint64_t> tag;  ///< It is missing if there is no envelope.
    std::uint64_t bytes = 0;
    bool is_whole = false;  ///< Its slot holds the whole message, as far as is known.
  };

  void take_ring(const std::byte* read);
  void take_message(const std::byte* read);
  bool advance();
  void pop() noexcept;

  Comm& comm_;
  const int peer_;
  const on_gpu::Fifo* const fifo_;
  UrgentCopy copy_;
  Reading reading_ = Reading::kNothing;
  std::uint64_t next_ = 0;      ///< The tickets below this are done with.
  std::uint64_t passable_ = 0;  ///< The holes below this may be passed.
  bool has_looked_ = false;
  bool has_sender_closed_ = false;
  bool reads_final_ = false;  ///< The ring's latest read began when nothing more could come.
  bool is_final_ = false;     ///< That read has ended.
  Clock::time_point next_read_;
  std::vector<Ticket> tickets_;  ///< The unclaimed ones, with the first at the back.
};

}  // namespace wpl
