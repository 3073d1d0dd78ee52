#include "core/wireup/trial_plan.hpp"

#include <algorithm>
#include <map>

namespace wpl {
namespace {

/// Each trial takes a QP and a thread on both its ranks.
constexpr std::size_t kMostTrialsForARank = 2 * kMostPorts;

enum class PortScope { kNearest, kAll };

template <class Visit>
void for_each_port_of(const PortMap& map, int rank, PortScope scope, Visit visit) {
  for (std::size_t port = 0; port < map.of(rank).ports.size(); ++port) {
    if (scope == PortScope::kAll || map.info_of({rank, port}).preference != 0) {
      visit(RankPort{rank, port});
    }
  }
}

/// The networks of each rank that has ports, in ascending order.
std::vector<std::vector<std::size_t>> networks_of_ranks(const PortMap& map, PortScope scope) {
  std::vector<std::vector<std::size_t>> all;
  for (int rank = 0; rank < map.size(); ++rank) {
    std::vector<std::size_t> networks;
    for_each_port_of(map, rank, scope,
                     [&](RankPort at) { networks.push_back(map.network_of(at)); });
    std::ranges::sort(networks);
    if (!networks.empty()) {
      all.push_back(std::move(networks));
    }
  }
  return all;
}

/// If true, each port has a partner on every other rank, so more trials would add nothing.
bool are_ranks_alike(const PortMap& map, PortScope scope) {
  const auto all = networks_of_ranks(map, scope);
  return std::ranges::adjacent_find(all, std::not_equal_to()) == all.end();
}

bool do_nearest_ports_share_a_network(const PortMap& map) {
  const auto all = networks_of_ranks(map, PortScope::kNearest);
  return std::ranges::any_of(all.front(), [&](std::size_t network) {
    return std::ranges::all_of(
        all, [&](const auto& each) { return std::ranges::binary_search(each, network); });
  });
}

bool is_worth_trying(const PortMap& map, RankPort first, RankPort second) {
  const std::size_t network = map.network_of(first);
  const std::size_t other = map.network_of(second);
  return network != other && map.of(first.rank).fabric == map.of(second.rank).fabric &&
         !map.has_failed(network, other);
}

/// Pairs each port with the one in its place on the machine before.
std::vector<PortTrial> trials_along_rails(const PortMap& map, PortScope scope) {
  using MachinePorts = std::map<std::string_view, RankPort>;  // The key is the port's address.
  std::map<std::pair<std::string_view, int>, MachinePorts> machines;
  for (int rank = 0; rank < map.size(); ++rank) {
    for_each_port_of(map, rank, scope, [&](RankPort at) {
      const PortInfo& info = map.info_of(at);
      MachinePorts& ports = machines[{map.of(rank).fabric, map.machine_of(rank)}];
      RankPort& owner = ports.try_emplace(text_in(info.address), at).first->second;
      owner = info.preference == 1 ? at : owner;  // That spreads a machine's trials over its ranks.
    });
  }
  std::vector<PortTrial> trials;
  std::vector<RankPort> before;
  for (const auto& [machine, by_address] : machines) {
    std::vector<RankPort> ports;
    for (const auto& [address, owner] : by_address) {
      ports.push_back(owner);
    }
    for (std::size_t place = 0; !before.empty() && place < std::max(before.size(), ports.size());
         ++place) {
      const PortTrial trial{before[place % before.size()], ports[place % ports.size()]};
      if (is_worth_trying(map, trial.first, trial.second)) {
        trials.push_back(trial);
      }
    }
    before = std::move(ports);
  }
  return trials;
}

/// The ports of one network, which take turns to stand for it.
struct NetworkMembers {
  [[nodiscard]] RankPort take() { return ports[turn++ % ports.size()]; }

  [[nodiscard]] std::optional<RankPort> take_off(const PortMap& map, int machine) {
    for (std::size_t left = ports.size(); left != 0; --left) {
      if (const RankPort next = take(); map.machine_of(next.rank) != machine) {
        return next;
      }
    }
    return std::nullopt;
  }

  std::vector<RankPort> ports;
  std::size_t turn = 0;
};

std::optional<PortTrial> find_trial(const PortMap& map, NetworkMembers& one,
                                    NetworkMembers& other) {
  const RankPort first = one.take();
  if (const std::optional<RankPort> second = other.take_off(map, map.machine_of(first.rank))) {
    return PortTrial{first, *second};
  }
  const RankPort second = other.take();
  const std::optional<RankPort> instead = one.take_off(map, map.machine_of(second.rank));
  return instead ? std::optional(PortTrial{*instead, second}) : std::nullopt;
}

/// Pairs each network with each of the largest.
std::vector<PortTrial> trials_between_networks(const PortMap& map, PortScope scope) {
  std::map<std::size_t, NetworkMembers> by_name;
  for (int rank = 0; rank < map.size(); ++rank) {
    for_each_port_of(map, rank, scope,
                     [&](RankPort at) { by_name[map.network_of(at)].ports.push_back(at); });
  }
  std::vector<NetworkMembers> networks;
  networks.reserve(by_name.size());
  for (auto& [name, members] : by_name) {
    networks.push_back(std::move(members));
  }
  std::ranges::stable_sort(networks, std::greater(),
                           [](const NetworkMembers& each) { return each.ports.size(); });
  std::vector<PortTrial> trials;
  std::vector<std::size_t> counts(static_cast<std::size_t>(map.size()));
  for (std::size_t large = 0; large < std::min(networks.size(), kMostPorts); ++large) {
    for (std::size_t small = large + 1; small < networks.size(); ++small) {
      const std::optional<PortTrial> trial = find_trial(map, networks[large], networks[small]);
      if (!trial) {
        continue;
      }
      std::size_t& at_first = counts[static_cast<std::size_t>(trial->first.rank)];
      std::size_t& at_second = counts[static_cast<std::size_t>(trial->second.rank)];
      if (std::max(at_first, at_second) < kMostTrialsForARank &&
          is_worth_trying(map, trial->first, trial->second)) {
        trials.push_back(*trial);
        ++at_first;
        ++at_second;
      }
    }
  }
  return trials;
}

}  // namespace

void plan_trials(const PortMap& map, const std::function<void(std::span<const PortTrial>)>& run) {
  const auto run_any = [&](const std::vector<PortTrial>& trials) {
    if (!trials.empty()) {
      run(trials);
    }
  };
  for (const PortScope scope : {PortScope::kNearest, PortScope::kAll}) {
    run_any(trials_along_rails(map, scope));
    if (are_ranks_alike(map, scope)) {
      return;
    }
    run_any(trials_between_networks(map, scope));
    if (scope == PortScope::kNearest && do_nearest_ports_share_a_network(map)) {
      return;
    }
  }
}

}  // namespace wpl
