#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/completion.hpp"
#include "memory/buffer.hpp"

namespace wpl {

/// On the wire, in an offer.
enum class MoverId : std::uint8_t { kNone, kSingleCopy, kCudaIpc, kCount };

/// Part of a read: `bytes` at `remote` in the peer's address space go to `local`.
struct Move {
  std::byte* local;
  std::uint64_t remote;
  std::uint64_t bytes;
  const std::byte* key;  ///< What describe() wrote for the piece that `remote` is in; unaligned.
};

/// Moves bytes straight from a peer's buffer to ours.
class Mover {
 public:
  struct Traits {
    MoverId id;
    const char* path;
    std::size_t key_bytes;
    /// The most to read at a time, so that a huge message does not keep the comm from other work.
    std::uint64_t slice_bytes;
  };

  explicit Mover(const Traits& facts) : traits(facts) {}
  virtual ~Mover() = default;

  /// Writes the key with which `peer` can read a piece of ours. Throws Error, saying why not.
  virtual void describe(int peer, const Piece& piece, std::byte* key) = 0;

  /// Whether reading from `peer` into memory on `device` is worth trying.
  [[nodiscard]] virtual bool can_read(int peer, Device device) const noexcept = 0;

  /// Returns true if the read is done, or false if `completion` will be told later. Throws Error if
  /// it cannot be done, and then nothing is in flight.
  [[nodiscard]] virtual bool read(int peer, Device device, std::span<const Move> moves,
                                  Completion& completion) = 0;

  /// Releases what is held for a peer that has gone.
  virtual void forget(int peer) noexcept = 0;

  const Traits traits;
};

}  // namespace wpl
