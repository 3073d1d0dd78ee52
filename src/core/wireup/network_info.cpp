#include "core/wireup/network_info.hpp"

#include <algorithm>
#include <cstring>

#include "base/bytes.hpp"

namespace wpl {

namespace {

struct PackedPort {
  NetworkLabel label;
  std::array<char, 42> address;
  std::uint8_t preference;
  std::uint8_t is_bond;
};
static_assert(sizeof(PackedPort) == 48);

/// A NetworkInfo on the wire. A rank without ports has its LinkObstacle in their place.
struct PackedNetworkInfo {
  NetworkAddress address;
  decltype(NetworkInfo::fabric) fabric;
  std::uint8_t has_nic;
  std::uint8_t port_count;
  std::array<PackedPort, kMostPorts> ports;
};
static_assert(sizeof(PackedNetworkInfo) == 1016 &&
              sizeof(PackedNetworkInfo) <= Bootstrap::kSureExchangeBytes);

/// A long address loses its middle. The port's name and the end of its GID still tell it from
/// others.
PackedPort pack_port(std::string_view fabric, const PortInfo& port) {
  PackedPort packed{0, {}, port.preference, port.is_bond};
  constexpr std::size_t kEndBytes = (sizeof packed.address - 2) / 2;
  std::string address(text_in(port.address));
  if (address.size() > packed.address.size()) {
    address.replace(kEndBytes, address.size() - 2 * kEndBytes, "..");
  }
  address.copy(packed.address.data(), packed.address.size());
  packed.label = recall_network(fabric, address);
  return packed;
}

NetworkInfo unpack_info(const PackedNetworkInfo& packed) {
  NetworkInfo info{packed.address,
                   {},
                   packed.fabric,
                   packed.has_nic,
                   std::min<std::uint8_t>(packed.port_count, kMostPorts),
                   {},
                   {}};
  if (info.port_count == 0) {
    std::memcpy(&info.obstacle, packed.ports.data(), sizeof info.obstacle);
  }
  for (std::size_t index = 0; index < info.port_count; ++index) {
    const PackedPort& port = packed.ports[index];
    info.ports[index] = {{}, port.preference, port.is_bond};
    std::ranges::copy(port.address, info.ports[index].address.begin());
    info.labels[index] = port.label;
  }
  return info;
}

}  // namespace

std::string_view text_in(std::span<const char> field) noexcept {
  return {field.data(), ::strnlen(field.data(), field.size())};
}

LinkObstacle LinkObstacle::from(const std::optional<Error>& why) {
  LinkObstacle obstacle{WPL_OK, {}};
  if (why) {
    obstacle.status = why->status();
    std::string_view(why->what()).copy(obstacle.text.data(), obstacle.text.size());
  }
  return obstacle;
}

std::optional<Error> LinkObstacle::on_rank(int rank) const {
  if (status == WPL_OK) {
    return std::nullopt;
  }
  return Error(status == WPL_ERR_RESOURCE ? WPL_ERR_RESOURCE : WPL_ERR_UNSUPPORTED,
               "on rank {}, {}", rank, text_in(text));
}

NetworkInfos::NetworkInfos(Bootstrap& bootstrap, const NetworkAddress& address, RankPorts offer,
                           bool has_nic, std::optional<Error> obstacle, const Deadline& deadline)
    : rank_(bootstrap.rank),
      own_obstacle_(std::move(obstacle)),
      infos_(static_cast<std::size_t>(bootstrap.size)) {
  PackedNetworkInfo mine{address, {}, has_nic, static_cast<std::uint8_t>(offer.ports.size()), {}};
  offer.fabric.copy(mine.fabric.data(), mine.fabric.size());
  if (offer.ports.empty()) {
    const LinkObstacle packed = LinkObstacle::from(own_obstacle_);
    std::memcpy(mine.ports.data(), &packed, sizeof packed);
  }
  std::ranges::transform(offer.ports, mine.ports.begin(), [&](const PortInfo& port) {
    return pack_port(text_in(mine.fabric), port);
  });
  std::vector<PackedNetworkInfo> all(infos_.size());
  bootstrap.allgather(bytes_of(mine), std::as_writable_bytes(std::span(all)), deadline);
  std::ranges::transform(all, infos_.begin(), unpack_info);
}

std::vector<NetworkAddress> NetworkInfos::addresses() const {
  std::vector<NetworkAddress> all;
  all.reserve(infos_.size());
  for (const NetworkInfo& info : infos_) {
    all.push_back(info.address);
  }
  return all;
}

std::vector<RankPorts> NetworkInfos::ports() const {
  std::vector<RankPorts> all;
  all.reserve(infos_.size());
  for (const NetworkInfo& info : infos_) {
    all.push_back({text_in(info.fabric), std::span(info.ports).first(info.port_count)});
  }
  return all;
}

std::size_t NetworkInfos::most_ports() const noexcept {
  return std::ranges::max_element(infos_, {}, &NetworkInfo::port_count)->port_count;
}

bool NetworkInfos::any_has_nic() const noexcept {
  return std::ranges::any_of(infos_, [](const NetworkInfo& info) { return info.has_nic != 0; });
}

std::optional<Error> NetworkInfos::why_apart(int first, int second) const {
  if (own_obstacle_ && (first == rank_ || second == rank_)) {
    return own_obstacle_;
  }
  const NetworkInfo& one = infos_[static_cast<std::size_t>(first)];
  const NetworkInfo& other = infos_[static_cast<std::size_t>(second)];
  if (one.obstacle.status != WPL_OK) {
    return one.obstacle.on_rank(first);
  }
  if (other.obstacle.status != WPL_OK) {
    return other.obstacle.on_rank(second);
  }
  if (one.fabric != other.fabric) {
    return Error(WPL_ERR_UNSUPPORTED,
                 "rank {} is on {} and rank {} on {}; see WARPLINE_NIC, WARPLINE_PKEY and "
                 "WARPLINE_OFI_PROVIDER",
                 first, text_in(one.fabric), second, text_in(other.fabric));
  }
  return std::nullopt;
}

}  // namespace wpl
