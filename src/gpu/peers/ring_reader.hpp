#pragma once

#include <optional>
#include <vector>

#include "gpu/peers/urgent_copy.hpp"

namespace wpl {

/// Copies a FIFO's ring to the host, and then its unclaimed short messages. The FIFO may be this
/// rank's or the peer's. Its members need the comm lock.
///
/// Only a short message lies whole in the FIFO. Any other unclaimed ticket is a hole, for which the
/// sender may send an ordinary message.
class RingReader {
 public:
  /// What is known of the FIFO's sender.
  enum class Writer {
    kActive,  ///< It may yet fill a hole, so no message behind the first hole is read.
    kDone,    ///< It has stored all its short messages, so each is read until it is whole.
    kLost,    ///< A message that it has not finished is a hole.
  };

  struct Entry {
    [[nodiscard]] std::span<const std::byte> message() const noexcept {
      return std::as_bytes(std::span(words)).first(bytes);
    }

    std::uint64_t ticket;
    std::optional<std::uint64_t> tag = {};  ///< It is missing if there is no envelope.
    std::uint64_t bytes = 0;
    bool is_hole = true;
    std::vector<on_gpu::Word> words = {};
  };

  RingReader(JobQueue& job_queue, PinnedArena& arena);

  void start(const on_gpu::Fifo* fifo, std::uint64_t first_ticket, Writer writer) noexcept;
  void stop() noexcept {
    reading_ = Reading::kNothing;
    entries_.clear();
  }

  /// True if it did anything.
  bool poll();

  [[nodiscard]] bool is_reading() const noexcept { return reading_ != Reading::kNothing; }
  [[nodiscard]] Writer writer() const noexcept { return writer_; }

  /// Returns the unclaimed tickets in order, once the read has ended.
  [[nodiscard]] std::vector<Entry> take_entries() noexcept { return std::exchange(entries_, {}); }

  /// Whether a receive had claimed this short message when the ring was last read, if it ever was.
  [[nodiscard]] bool is_claimed(std::uint64_t ticket) const noexcept {
    return ring_.claimed[ticket % on_gpu::kFifoSlots] > ticket;
  }

  /// Whether no copy can still touch the FIFO or the pinned memory.
  [[nodiscard]] bool is_quiet() noexcept { return copy_.is_idle(); }

 private:
  enum class Reading { kNothing, kRing, kMessage };

  void take_ring(const std::byte* read);
  void take_pairs(const std::byte* read);
  void read_on() noexcept;

  UrgentCopy copy_;
  Reading reading_ = Reading::kNothing;
  Writer writer_ = Writer::kActive;
  const on_gpu::Fifo* fifo_ = nullptr;
  std::uint64_t first_ticket_ = 0;
  on_gpu::FifoRing ring_{};
  std::vector<Entry> entries_;
  std::size_t current_ = 0;  ///< The index of the entry whose message is being read.
};

}  // namespace wpl
