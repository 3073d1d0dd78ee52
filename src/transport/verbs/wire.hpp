// What two verbs links say to each other. kWireVersion covers it.
#pragma once

#include <array>
#include <cstdint>

#include "transport/ports.hpp"

namespace wpl::verbs {

/// The length of every receive buffer, header included: two packets at the largest MTU.
inline constexpr std::uint32_t kBufferBytes = 8 * 1024;

enum class SendType : std::uint8_t {
  kLast,     ///< A whole frame, or the end of one.
  kMore,     ///< The next send continues the frame.
  kPiece,    ///< Part of a stream, which needs no joining.
  kNothing,  ///< It was sent only to get a CQE.
};

struct SendHeader {
  std::uint32_t rank;
  std::uint8_t kind;
  SendType type;
  std::uint16_t unused;
  std::uint64_t word;
};
static_assert(sizeof(SendHeader) == 16);

inline constexpr std::uint32_t kBufferPayloadBytes = kBufferBytes - sizeof(SendHeader);

struct QpAddress {
  std::array<std::uint8_t, 16> gid;
  std::uint32_t number;
  std::uint32_t psn;
  std::uint32_t max_message_bytes;
  std::uint16_t lid;
  std::uint8_t mtu;
  std::uint8_t max_rd_atomic;  ///< How many RDMA reads it can serve at once.
};
static_assert(sizeof(QpAddress) == 32);

/// The kinds of ControlMessage. For each QP, both ends send kAddress, and answer the other's with
/// kReady once they can receive. The epoch of those two is the RMA QP's, or 0 for the QP that
/// carries frames.
enum ControlKind : std::uint8_t {
  kAddress,    ///< Its body is a QpOffer.
  kReady,      ///< Its body is a QpName.
  kPathState,  ///< Its body is a PathState.
  kResume,     ///< Its body is a Resume.
};

/// PathTable explains versions.
struct PathState {
  std::uint32_t path;
  std::uint32_t version;
};
static_assert(sizeof(PathState) == 8);

/// With the epoch, it tells a QP from all others that two ranks have had.
struct QpName {
  std::uint32_t path;
  std::uint32_t
      version;  ///< The path's version or, for the QP that carries frames, its generation.

  friend bool operator==(QpName, QpName) = default;
};
static_assert(sizeof(QpName) == 8);

struct QpOffer {
  QpName name;
  QpAddress address;
};
static_assert(sizeof(QpOffer) == 40);

/// Says how many sends had arrived, ever, when the frames moved to the QP of this generation.
struct Resume {
  std::uint32_t generation;
  std::uint32_t received;
};
static_assert(sizeof(Resume) == 8);

/// Follows each piece of a buffer that is described to the peer. Only as many rkeys are sent as a
/// rank of the comm can have ports.
struct RemoteKey {
  /// The epoch in a window's key, which is good for as long as its MRs live.
  static constexpr std::uint32_t kAnyEpoch = 0;
  /// The rkey for a port on which the memory is not registered.
  static constexpr std::uint32_t kNone = UINT32_MAX;

  [[nodiscard]] static constexpr std::size_t bytes_for(std::size_t ports) noexcept {
    return sizeof shift + sizeof epoch + ports * sizeof(std::uint32_t);
  }

  std::uint64_t shift;  ///< What to add to an address of its owner's to get the iova.
  std::uint32_t epoch;
  std::array<std::uint32_t, kMostPorts> rkeys;  ///< The index is that of its owner's port.
  std::uint32_t unused;
};
static_assert(sizeof(RemoteKey) == 80);

}  // namespace wpl::verbs
