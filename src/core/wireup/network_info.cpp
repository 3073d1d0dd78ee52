#include "core/wireup/network_info.hpp"

#include <algorithm>
#include <cstring>

#include "base/bytes.hpp"

namespace wpl {
namespace {

std::string_view text_in(std::span<const char> field) {
  return {field.data(), ::strnlen(field.data(), field.size())};
}

}  // namespace

NetworkInfos::NetworkInfos(Bootstrap& bootstrap, const NetworkAddress& address,
                           std::string_view fabric, std::string_view port, bool has_nic,
                           std::optional<Error> obstacle, const Deadline& deadline)
    : own_obstacle_(std::move(obstacle)), infos_(static_cast<std::size_t>(bootstrap.size)) {
  NetworkInfo mine{address, {}, {}, WPL_OK, {}, has_nic};
  fabric.copy(mine.fabric.data(), mine.fabric.size());
  port.copy(mine.port.data(), mine.port.size());
  if (own_obstacle_) {
    mine.obstacle_status = own_obstacle_->status();
    std::string_view(own_obstacle_->what()).copy(mine.obstacle.data(), mine.obstacle.size());
  }
  bootstrap.allgather(bytes_of(mine), std::as_writable_bytes(std::span(infos_)), deadline);
}

std::vector<NetworkAddress> NetworkInfos::addresses() const {
  std::vector<NetworkAddress> all;
  all.reserve(infos_.size());
  for (const NetworkInfo& info : infos_) {
    all.push_back(info.address);
  }
  return all;
}

std::string_view NetworkInfos::port_of(int rank) const noexcept {
  return text_in(infos_[static_cast<std::size_t>(rank)].port);
}

bool NetworkInfos::have_one_port() const noexcept {
  return std::ranges::all_of(
      infos_, [&](const NetworkInfo& info) { return info.port == infos_.front().port; });
}

bool NetworkInfos::any_has_nic() const noexcept {
  return std::ranges::any_of(infos_, [](const NetworkInfo& info) { return info.has_nic != 0; });
}

std::optional<Error> NetworkInfos::why_no_rdma() const {
  if (own_obstacle_) {
    return own_obstacle_;
  }
  for (int rank = 0; const NetworkInfo& info : infos_) {
    if (text_in(info.fabric).empty()) {
      const bool at_limit = info.obstacle_status == WPL_ERR_RESOURCE;
      return Error(at_limit ? WPL_ERR_RESOURCE : WPL_ERR_UNSUPPORTED, "on rank {}, {}", rank,
                   text_in(info.obstacle));
    }
    if (info.fabric != infos_.front().fabric) {
      return Error(WPL_ERR_UNSUPPORTED,
                   "rank 0 is on {} and rank {} on {}; see WARPLINE_NIC, WARPLINE_PKEY and "
                   "WARPLINE_OFI_PROVIDER",
                   text_in(infos_.front().fabric), rank, text_in(info.fabric));
    }
    ++rank;
  }
  return std::nullopt;
}

}  // namespace wpl
