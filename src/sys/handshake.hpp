// How the two ends of a connection prove that they know a secret, without sending it:
//
//   connector to listener   a Greeting, with a fresh nonce
//   listener to connector   the challenge: a fresh nonce, and nothing else
//   connector to listener   the connector's proof
//   listener to connector   the welcome: the listener's proof, which it may hold back
//
// The connector proves first, so one without the secret gets nothing to test guesses against.
// These four messages are the same in every version: that is how a rank of another version is told
// from a stranger, and named in an error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "sys/fd.hpp"
#include "sys/secret.hpp"

namespace wpl {

/// Covers the start-up messages, the frames and the layout of shared memory.
inline constexpr std::uint32_t kWireVersion = 6;

/// The first bytes on every connection.
struct Greeting {
  static constexpr std::uint32_t kMagic = 0x4e4c5057;  // "WPLN"
  std::uint32_t magic = kMagic;
  std::uint32_t version = kWireVersion;
  std::int32_t rank = 0;
  std::int32_t size = 0;
  Secret nonce{};
};
static_assert(sizeof(Greeting) == 32);

/// All that a connector sends.
struct Credentials {
  Greeting greeting;
  Secret proof;
};
static_assert(sizeof(Credentials) == 48);

/// Which side made a proof is part of it, so that an echo proves nothing. Connecting to a free
/// local port can connect a socket to itself.
enum class Prover : std::uint8_t { kConnector = 1, kListener = 2 };

[[nodiscard]] Secret prove(Prover prover, const Secret& secret, const Greeting& greeting,
                           const Secret& challenge) noexcept;

/// On a Unix socket the kernel vouches for both ends' user, and no other user can listen in. So the
/// challenge is this constant and is not sent, which saves a round trip for each pair of ranks.
inline constexpr Secret kLocalChallenge{};

[[nodiscard]] Credentials local_credentials(const Secret& secret, int rank, int size) noexcept;

/// Sends one of the four messages, which a new socket's buffer takes whole. Sets errno if it fails.
[[nodiscard]] bool try_send_handshake(const Fd& socket,
                                      std::span<const std::byte> message) noexcept;

}  // namespace wpl
