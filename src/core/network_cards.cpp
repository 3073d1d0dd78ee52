#include "core/network_cards.hpp"

#include <algorithm>
#include <cstring>

#include "base/bytes.hpp"

namespace wpl {
namespace {

std::string_view text_in(std::span<const char> field) {
  return {field.data(), ::strnlen(field.data(), field.size())};
}

}  // namespace

NetworkCards::NetworkCards(Bootstrap& bootstrap, const NetworkAddress& address,
                           std::string_view fabric, bool has_nic, std::optional<Error> obstacle,
                           const Deadline& deadline)
    : own_obstacle_(std::move(obstacle)), cards_(static_cast<std::size_t>(bootstrap.size)) {
  NetworkCard mine{address, {}, WPL_OK, {}, has_nic};
  fabric.copy(mine.fabric.data(), mine.fabric.size());
  if (own_obstacle_) {
    mine.obstacle_status = own_obstacle_->status();
    std::string_view(own_obstacle_->what()).copy(mine.obstacle.data(), mine.obstacle.size());
  }
  bootstrap.allgather(bytes_of(mine), std::as_writable_bytes(std::span(cards_)), deadline);
}

std::vector<NetworkAddress> NetworkCards::addresses() const {
  std::vector<NetworkAddress> all;
  all.reserve(cards_.size());
  for (const NetworkCard& card : cards_) {
    all.push_back(card.address);
  }
  return all;
}

bool NetworkCards::any_has_nic() const noexcept {
  return std::any_of(cards_.begin(), cards_.end(),
                     [](const NetworkCard& card) { return card.has_nic != 0; });
}

std::optional<Error> NetworkCards::why_no_rdma() const {
  if (own_obstacle_) {
    return own_obstacle_;
  }
  for (int rank = 0; const NetworkCard& card : cards_) {
    if (text_in(card.fabric).empty()) {
      const bool at_limit = card.obstacle_status == WPL_ERR_RESOURCE;
      return Error(at_limit ? WPL_ERR_RESOURCE : WPL_ERR_UNSUPPORTED, "on rank {}, {}", rank,
                   text_in(card.obstacle));
    }
    if (card.fabric != cards_.front().fabric) {
      return Error(WPL_ERR_UNSUPPORTED,
                   "rank 0 is on {} and rank {} on {}; see WARPLINE_NIC and WARPLINE_OFI_PROVIDER",
                   text_in(cards_.front().fabric), rank, text_in(card.fabric));
    }
    ++rank;
  }
  return std::nullopt;
}

}  // namespace wpl
