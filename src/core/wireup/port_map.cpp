#include "core/wireup/port_map.hpp"

#include <algorithm>
#include <map>
#include <tuple>

namespace wpl {

// A port is sure to reach itself, and a link without port addresses has nothing to try.
PortMap::PortMap(std::vector<RankPorts> ranks, std::vector<int> machines, bool on_one_host)
    : ranks_(std::move(ranks)), machines_(std::move(machines)) {
  std::map<std::tuple<int, std::string_view, std::string_view>, std::size_t> nodes;
  for (int rank = 0; rank < size(); ++rank) {
    first_nodes_.push_back(parents_.size());
    for (const PortInfo& port : of(rank).ports) {
      const std::string_view address = text_in(port.address);
      const int place = on_one_host || address.empty() ? 0 : machine_of(rank);
      parents_.push_back(
          nodes.try_emplace({place, of(rank).fabric, address}, parents_.size()).first->second);
    }
  }
}

std::size_t PortMap::network_of(RankPort at) const noexcept {
  std::size_t node = node_of(at);
  while (parents_[node] != node) {
    parents_[node] = parents_[parents_[node]];
    node = parents_[node];
  }
  return node;
}

void PortMap::note_success(const PortTrial& trial) {
  const std::size_t first = network_of(trial.first);
  const std::size_t second = network_of(trial.second);
  parents_[std::max(first, second)] = std::min(first, second);
}

void PortMap::note_failure(const PortTrial& trial, std::string why) {
  failures_.push_back({trial, std::move(why)});
}

bool PortMap::has_failed(std::size_t network, std::size_t other) const noexcept {
  return std::ranges::any_of(failures_, [&](const Failure& failure) {
    const std::size_t first = network_of(failure.trial.first);
    const std::size_t second = network_of(failure.trial.second);
    return (first == network && second == other) || (first == other && second == network);
  });
}

bool PortMap::is_on(int rank, std::size_t network) const noexcept {
  for (std::size_t port = 0; port < of(rank).ports.size(); ++port) {
    if (network_of({rank, port}) == network) {
      return true;
    }
  }
  return false;
}

bool PortMap::are_joined(int first, int second) const noexcept {
  for (std::size_t port = 0; port < of(first).ports.size(); ++port) {
    if (is_on(second, network_of({first, port}))) {
      return true;
    }
  }
  return false;
}

// Ranks that are on the same networks fare alike, so two of each kind, on different machines, speak
// for the rest.
std::optional<std::pair<int, int>> PortMap::find_unjoined() const {
  std::map<std::vector<std::size_t>, std::vector<int>> kinds;
  std::vector<int> samples;
  for (int rank = 0; rank < size(); ++rank) {
    std::vector<std::size_t> networks(of(rank).ports.size());
    for (std::size_t port = 0; port < networks.size(); ++port) {
      networks[port] = network_of({rank, port});
    }
    std::vector<int>& alike = kinds[networks];
    if (alike.empty() || (alike.size() == 1 && machine_of(alike.front()) != machine_of(rank))) {
      alike.push_back(rank);
      samples.push_back(rank);
    }
  }
  for (const int first : samples) {
    for (const int second : samples) {
      if (machine_of(first) != machine_of(second) && !are_joined(first, second)) {
        return std::pair<int, int>(std::minmax(first, second));
      }
    }
  }
  return std::nullopt;
}

bool PortMap::joins_any() const {
  std::map<std::size_t, int> first_machines;
  for (int rank = 0; rank < size(); ++rank) {
    for (std::size_t port = 0; port < of(rank).ports.size(); ++port) {
      const int machine = machine_of(rank);
      if (first_machines.try_emplace(network_of({rank, port}), machine).first->second != machine) {
        return true;
      }
    }
  }
  return false;
}

Error PortMap::explain(int first, int second) const {
  constexpr const char* kAdvice = "see WARPLINE_NIC and WARPLINE_GID_INDEX";
  for (const auto& [trial, why] : failures_) {
    const std::size_t from = network_of(trial.first);
    const std::size_t to = network_of(trial.second);
    if (!why.empty() &&
        ((is_on(first, from) && is_on(second, to)) || (is_on(first, to) && is_on(second, from)))) {
      return {WPL_ERR_UNSUPPORTED,
              "rank {}'s port {} does not reach rank {}'s port {}: {}; {}",
              trial.first.rank,
              text_in(info_of(trial.first).address),
              trial.second.rank,
              text_in(info_of(trial.second).address),
              why,
              kAdvice};
    }
  }
  return {WPL_ERR_UNSUPPORTED, "no port of rank {} was found to reach one of rank {}; {}", first,
          second, kAdvice};
}

}  // namespace wpl
