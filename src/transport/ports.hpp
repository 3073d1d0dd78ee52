// The ports of a NIC's link, and the paths over which two ranks join them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace wpl {

/// A machine with eight GPUs has up to two ports for each.
inline constexpr std::size_t kMostPorts = 16;

/// The most paths between two ranks. It is enough for two bonds, or for a NIC with four ports.
inline constexpr std::size_t kMostPaths = 4;

/// It has a bit for the index of each port.
using PortSet = std::uint32_t;

/// What a rank tells the others of one of its ports. It goes on the wire.
struct PortInfo {
  /// The port's name and its address, such as a GID. It is empty if the link has no PortProbe.
  std::array<char, 62> address;
  /// The ports that are nearest the rank count from 1, in the order in which it prefers them. The
  /// others have 0.
  std::uint8_t preference;
  std::uint8_t is_bond;  ///< The port has several cables, of which one QP uses only one.
};
static_assert(sizeof(PortInfo) == 64);

/// The two ends of a path to a peer. Each is an index into its rank's list of ports.
struct PortPair {
  std::uint8_t local;
  std::uint8_t remote;

  friend bool operator==(PortPair, PortPair) = default;
};

/// The paths to one peer. The peer has the same ones, in the same order.
using PortPairs = std::vector<PortPair>;

}  // namespace wpl
