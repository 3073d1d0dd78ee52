#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "bootstrap/bootstrap.hpp"
#include "core/wireup/known_networks.hpp"
#include "transport/nic.hpp"

namespace wpl {

/// Why a rank has no RDMA link, in a form that lets every rank say so. It goes on the wire.
struct LinkObstacle {
  [[nodiscard]] static LinkObstacle from(const std::optional<Error>& why);
  [[nodiscard]] std::optional<Error> on_rank(int rank) const;

  wpl_status status;  ///< It is WPL_OK if there is no obstacle.
  std::array<char, 188> text;
};
static_assert(sizeof(LinkObstacle) == 192);

/// What each rank tells the others when some of them need a network. It is packed for the wire.
struct NetworkInfo {
  NetworkAddress address;
  LinkObstacle obstacle;
  std::array<char, 46> fabric;
  std::uint8_t has_nic;  ///< It has a usable port, even if it could not make a link on it.
  std::uint8_t port_count;
  std::array<PortInfo, kMostPorts> ports;
  std::array<NetworkLabel, kMostPorts> labels;
};

/// What a rank's RDMA link offers.
struct RankPorts {
  std::string_view fabric;
  std::span<const PortInfo> ports;  ///< There are none if the rank has no link.
};

/// Every rank's NetworkInfo, which the constructor exchanges.
class NetworkInfos {
 public:
  NetworkInfos(Bootstrap& bootstrap, const NetworkAddress& address, RankPorts offer, bool has_nic,
               std::optional<Error> obstacle, const Deadline& deadline);

  [[nodiscard]] std::vector<NetworkAddress> addresses() const;

  /// The views last as long as this object.
  [[nodiscard]] std::vector<RankPorts> ports() const;
  /// What the rank has recalled of its port's network.
  [[nodiscard]] NetworkLabel label_of(int rank, std::size_t port) const noexcept {
    return infos_[static_cast<std::size_t>(rank)].labels[port];
  }
  [[nodiscard]] std::size_t most_ports() const noexcept;

  /// Why two ranks cannot use RDMA, if that is plain without trying their ports.
  [[nodiscard]] std::optional<Error> why_apart(int first, int second) const;

  [[nodiscard]] bool any_has_nic() const noexcept;

 private:
  const int rank_;
  std::optional<Error> own_obstacle_;
  std::vector<NetworkInfo> infos_;
};

/// The text in a field that a peer has filled, and that may lack a final zero.
[[nodiscard]] std::string_view text_in(std::span<const char> field) noexcept;

}  // namespace wpl
