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

/// What a listener sends a connection that it accepts. It is not how a greeting starts, since
/// dialling a free local port can connect a socket to itself.
inline constexpr std::byte kWelcome{0xa5};

/// Holds a listener's new connections until they have shown the secret. One that is silent, slow
/// or wrong delays nobody, and is told nothing.
class Lobby {
 public:
  struct Guest {
    Fd socket;
    Greeting greeting;
    std::size_t received_bytes = 0;
  };

  /// Connections that may wait beside those of the peers. Then the oldest makes room.
  static constexpr std::size_t kStrangers = 64;

  Lobby(Fd listener, const Secret& secret, std::size_t peers);

  /// The next connection that knows the secret. Returns none at the deadline, or when one of
  /// `watched` is ready, whose revents then say so.
  [[nodiscard]] std::optional<Guest> admit(const Deadline& deadline,
                                           std::span<pollfd> watched = {});

  /// Appends what admit() would wait on.
  void watch(std::vector<pollfd>& fds) const;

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
