#include "core/wireup/path_choice.hpp"

#include <algorithm>
#include <iterator>

namespace wpl {
namespace {

using PortList = std::vector<RankPort>;

/// A rank's nearest ports in the order in which it prefers them, or else its other ports.
PortList list_ports(const PortMap& map, int rank, bool nearest) {
  PortList ports;
  for (std::size_t port = 0; port < map.of(rank).ports.size(); ++port) {
    if ((map.info_of({rank, port}).preference != 0) == nearest) {
      ports.push_back({rank, port});
    }
  }
  std::ranges::stable_sort(ports, {}, [&](RankPort at) { return map.info_of(at).preference; });
  return ports;
}

PortList ports_on(const PortMap& map, const PortList& ports, std::size_t network) {
  PortList found;
  std::ranges::copy_if(ports, std::back_inserter(found),
                       [&](RankPort at) { return map.network_of(at) == network; });
  return found;
}

/// Ports of the same index are likely to share a switch, so it puts those opposite each other.
void align_rails(const PortList& ours, PortList& theirs) {
  for (std::size_t place = 0; place < std::min(ours.size(), theirs.size()); ++place) {
    const auto same = std::ranges::find(theirs, ours[place].port, &RankPort::port);
    if (same != theirs.end()) {
      std::swap(*same, theirs[place]);
    }
  }
}

/// Appends pairs of ports that share a network. With `uses_all`, a port has several paths if the
/// other rank has more ports on its network.
void match_ports(const PortMap& map, const PortList& first, const PortList& second, bool uses_all,
                 PortPairs& pairs) {
  for (const RankPort each : first) {
    const std::size_t network = map.network_of(each);
    const PortList ours = ports_on(map, first, network);
    PortList theirs = ports_on(map, second, network);
    if (ours.front().port != each.port || theirs.empty()) {
      continue;
    }
    align_rails(ours, theirs);
    const std::size_t count =
        uses_all ? std::max(ours.size(), theirs.size()) : std::min(ours.size(), theirs.size());
    for (std::size_t place = 0; place < count; ++place) {
      pairs.push_back({static_cast<std::uint8_t>(ours[place % ours.size()].port),
                       static_cast<std::uint8_t>(theirs[place % theirs.size()].port)});
    }
  }
}

/// A bond gets two paths, as long as there is room for them.
PortPairs widen_bonds(const PortMap& map, int first, int second, const PortPairs& pairs) {
  PortPairs widened;
  for (std::size_t room = kMostPaths - pairs.size(); const PortPair pair : pairs) {
    widened.push_back(pair);
    if (room != 0 && (map.info_of({first, pair.local}).is_bond != 0 ||
                      map.info_of({second, pair.remote}).is_bond != 0)) {
      widened.push_back(pair);
      --room;
    }
  }
  return widened;
}

}  // namespace

PortPairs choose_paths(const PortMap& map, int rank, int peer) {
  const int first = std::min(rank, peer);
  const int second = std::max(rank, peer);
  const PortList near_first = list_ports(map, first, true);
  const PortList near_second = list_ports(map, second, true);
  PortPairs pairs;
  match_ports(map, near_first, near_second, /*uses_all*/ true, pairs);
  if (pairs.empty()) {
    const PortList far_first = list_ports(map, first, false);
    const PortList far_second = list_ports(map, second, false);
    match_ports(map, near_first, far_second, /*uses_all*/ false, pairs);
    match_ports(map, far_first, near_second, /*uses_all*/ false, pairs);
    if (pairs.empty()) {
      match_ports(map, far_first, far_second, /*uses_all*/ false, pairs);
      pairs.resize(std::min<std::size_t>(pairs.size(), 1));
    }
  }
  pairs.resize(std::min(pairs.size(), kMostPaths));
  pairs = widen_bonds(map, first, second, pairs);
  if (rank != first) {
    for (PortPair& pair : pairs) {
      std::swap(pair.local, pair.remote);
    }
  }
  return pairs;
}

bool are_first_ports_joined(const PortMap& map, int rank, int peer) {
  const PortList ours = list_ports(map, rank, true);
  const PortList theirs = list_ports(map, peer, true);
  return !ours.empty() && !theirs.empty() &&
         map.network_of(ours.front()) == map.network_of(theirs.front());
}

}  // namespace wpl
