#pragma once

#include <array>
#include <optional>
#include <vector>

#include "bootstrap/bootstrap.hpp"
#include "transport/nic.hpp"

namespace wpl {

/// What each rank tells the others when some of them need a network.
struct NetworkInfo {
  NetworkAddress address;
  std::array<char, 44> fabric;  ///< Empty if the rank could not make an RDMA link.
  std::array<char, 64> port;    ///< Its NicLink::port_address().
  wpl_status obstacle_status;   ///< With `obstacle`, why it could not, so that every rank can say.
  std::array<char, 191> obstacle;
  std::uint8_t has_nic;  ///< It has a usable port, even if it could not make a link on it.
};
static_assert(sizeof(NetworkInfo) == 504);

/// Every rank's NetworkInfo, which the constructor exchanges. A comm uses RDMA only if all ranks
/// can.
class NetworkInfos {
 public:
  NetworkInfos(Bootstrap& bootstrap, const NetworkAddress& address, std::string_view fabric,
               std::string_view port, bool has_nic, std::optional<Error> obstacle,
               const Deadline& deadline);

  [[nodiscard]] std::vector<NetworkAddress> addresses() const;

  /// Why the comm cannot use RDMA. It is empty on all ranks, or on none.
  [[nodiscard]] std::optional<Error> why_no_rdma() const;

  [[nodiscard]] std::string_view port_of(int rank) const noexcept;
  [[nodiscard]] bool have_one_port() const noexcept;

  [[nodiscard]] bool any_has_nic() const noexcept;

 private:
  std::optional<Error> own_obstacle_;
  std::vector<NetworkInfo> infos_;
};

}  // namespace wpl
