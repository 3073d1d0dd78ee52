#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <span>
#include <vector>

#include "base/deadline.hpp"
#include "sys/fd.hpp"
#include "sys/secret.hpp"

namespace wpl {

/// Covers the start-up messages, the frames and the layout of shared memory.
inline constexpr std::uint32_t kWireVersion = 1;

/// The first bytes on every connection. This layout is the same in every version.
struct Greeting {
  static constexpr std::uint32_t kMagic = 0x4e4c5057;  // "WPLN"
  std::uint32_t magic = kMagic;
  std::uint32_t version = kWireVersion;
  std::int32_t rank = 0;
  std::int32_t size = 0;
  Secret secret;
};
static_assert(sizeof(Greeting) == 32);

/// Holds a listener's new connections until they have shown the secret. One that is silent, slow
/// or wrong delays nobody, and is told nothing.
class Lobby {
 public:
  struct Guest {
    Fd socket;
    Greeting greeting;
    std::size_t received_bytes = 0;
  };

  /// At most `capacity` connections wait; the oldest then makes room.
  Lobby(Fd listener, const Secret& secret, std::size_t capacity);

  /// The next connection that knows the secret. Returns none at the deadline, or when one of
  /// `watched` is ready, whose revents then say so.
  [[nodiscard]] std::optional<Guest> admit(const Deadline& deadline,
                                           std::span<pollfd> watched = {});

  /// How many connections greeted us with another secret.
  [[nodiscard]] int wrong_secrets() const noexcept { return wrong_secrets_; }

 private:
  void accept_one();
  [[nodiscard]] std::optional<Guest> read_greetings(std::span<const pollfd> readiness);

  Fd listener_;
  Secret secret_;
  std::size_t capacity_;
  std::list<Guest> waiting_;
  int wrong_secrets_ = 0;
};

}  // namespace wpl
