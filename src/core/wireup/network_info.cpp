#include "core/wireup/network_info.hpp"

#include <algorithm>
#include <cstring>

#include "base/bytes.hpp"

namespace wpl {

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
  NetworkInfo mine{address,
                   LinkObstacle::from(own_obstacle_),
                   {},
                   has_nic,
                   static_cast<std::uint8_t>(offer.ports.size()),
                   {}};
  offer.fabric.copy(mine.fabric.data(), mine.fabric.size());
  std::ranges::copy(offer.ports, mine.ports.begin());
  bootstrap.allgather(bytes_of(mine), std::as_writable_bytes(std::span(infos_)), deadline);
  for (NetworkInfo& info : infos_) {
    info.port_count = std::min<std::uint8_t>(info.port_count, kMostPorts);
  }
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
