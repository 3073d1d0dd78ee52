#include "core/wireup/network.hpp"

#include <algorithm>
#include <map>

#include "base/bytes.hpp"
#include "core/wireup/path_choice.hpp"
#include "core/wireup/reachability.hpp"
#include "transport/split_link.hpp"
#include "transport/tcp/link.hpp"

namespace wpl {
namespace {

constexpr std::string_view kOverTcp = "the network is TCP, not RDMA";

Error forbidden_by(const PeerInfo& info, std::string_view transport) {
  return {WPL_ERR_UNSUPPORTED, "rank {}'s WARPLINE_TRANSPORT does not allow {}", info.rank,
          transport};
}

/// What each rank tells the others once it has its paths. It goes on the wire.
struct PathsInfo {
  NetworkAddress tcp_address;  ///< It is set if the comm has pairs of both kinds.
  LinkObstacle obstacle;
};
static_assert(sizeof(PathsInfo) == 392);

struct NetworkWireUp {
  void connect();
  [[nodiscard]] std::unique_ptr<NicLink> try_make_nic_link(std::optional<Error>& why_not);
  void sort_ports(const NetworkInfos& network, PortMap& map);
  [[nodiscard]] std::optional<Error> give_paths(const NetworkInfos& network, const PortMap& map);
  [[nodiscard]] std::optional<Error> exchange_paths_infos(const std::optional<Error>& own_obstacle);
  void allow_tcp(const NetworkInfos& network, const Error& why);
  void note_obstacle(int peer, const Error& why);
  void start_links(const NetworkInfos& network);
  void start_rdma(const NetworkInfos& network);

  Context& context;
  Bootstrap& bootstrap;
  const PeerInfos& infos;
  const Deadline& deadline;
  CommState& state;
  Links& links;
  Link::Listener& listener;

  Nic* nic = nullptr;
  std::unique_ptr<NicLink> nic_link = {};
  std::optional<NetworkPort> port = {};
  /// A link accepts on a port of its own, so a comm that has both kinds of pair needs a second.
  std::optional<NetworkPort> second_port = {};
  std::vector<NetworkAddress> second_addresses = {};
  std::vector<bool> by_rdma = std::vector<bool>(infos.all().size());
  std::vector<bool> by_tcp = std::vector<bool>(infos.all().size());
};

Error why_unjoined(const NetworkInfos& network, const PortMap& map, std::pair<int, int> pair) {
  const std::optional<Error> plain = network.why_apart(pair.first, pair.second);
  return plain ? *plain : map.explain(pair.first, pair.second);
}

// Addresses go in an exchange of their own, so that a job on one machine never listens or opens a
// NIC.
void NetworkWireUp::connect() {
  std::optional<Error> own_obstacle;
  nic_link = try_make_nic_link(own_obstacle);
  port.emplace(state.settings, infos.is_on_one_host());
  const std::string fabric = nic_link ? nic_link->fabric() : "";
  const std::vector<PortInfo> ports = nic_link ? nic_link->ports() : std::vector<PortInfo>();
  const NetworkInfos network(bootstrap, port->address, {fabric, ports}, nic != nullptr,
                             own_obstacle, deadline);
  PortMap map(network.ports(), infos.machines(), infos.is_on_one_host());
  sort_ports(network, map);

  const std::optional<std::pair<int, int>> unjoined = map.find_unjoined();
  if (unjoined) {
    allow_tcp(network, own_obstacle ? *own_obstacle : why_unjoined(network, map, *unjoined));
  }
  std::optional<Error> for_all;
  if (unjoined && map.joins_any() && !bootstrap.has_more_exchanges()) {
    for_all = why_unjoined(network, map, *unjoined);  // Nothing could announce the second ports.
  } else if (map.joins_any()) {
    if (unjoined) {
      second_port.emplace(state.settings, infos.is_on_one_host());
    }
    for_all = give_paths(network, map);
  }
  if (for_all) {
    allow_tcp(network, *for_all);
  }
  for (const PeerInfo& info : infos.all()) {
    const int peer = info.rank;
    if (infos.is_local(info)) {
      continue;
    }
    const bool is_joined = !for_all && map.are_joined(state.rank, peer);
    (is_joined ? by_rdma : by_tcp)[static_cast<std::size_t>(peer)] = true;
    if (!is_joined) {
      note_obstacle(peer,
                    for_all ? *for_all : why_unjoined(network, map, std::minmax(state.rank, peer)));
    } else if (!state.why_no_rdma && !are_first_ports_joined(map, state.rank, peer)) {
      state.why_no_rdma = Error(WPL_ERR_UNSUPPORTED, "rank {} is nearest another rail", peer);
    }
  }
  start_links(network);
}

std::unique_ptr<NicLink> NetworkWireUp::try_make_nic_link(std::optional<Error>& why_not) {
  if (const PeerInfo* unwilling = infos.first_without(kVerbs | kOfi)) {
    why_not = forbidden_by(*unwilling, "verbs or ofi");
    return nullptr;
  }
  try {
    nic = context.nic(why_not);
    if (nic == nullptr) {
      return nullptr;
    }
    if (const PeerInfo* unwilling = infos.first_without(nic->transport())) {
      throw forbidden_by(*unwilling, nic->transport() == kOfi ? "ofi" : "verbs");
    }
    return nic->make_link(state.rank, state.size, infos.is_on_one_host(), context.progress_thread(),
                          listener);
  } catch (const Error& error) {
    why_not = error;
    return nullptr;
  }
}

void NetworkWireUp::sort_ports(const NetworkInfos& network, PortMap& map) {
  if (bootstrap.has_more_exchanges()) {
    probe_ports(bootstrap, nic_link.get(), map, state.settings.network_timeout, deadline);
    const RankPorts& own = map.of(state.rank);
    for (std::size_t index = 0; index < own.ports.size(); ++index) {
      const auto label =
          static_cast<NetworkLabel>(state.identity + map.network_of({state.rank, index}));
      remember_network(own.fabric, text_in(own.ports[index].address), label, state.size);
    }
    return;
  }
  std::map<NetworkLabel, RankPort> first_with;
  for (int rank = 0; rank < state.size; ++rank) {
    for (std::size_t index = 0; index < map.of(rank).ports.size(); ++index) {
      if (const NetworkLabel label = network.label_of(rank, index); label != 0) {
        const RankPort here{rank, index};
        map.note_success({first_with.try_emplace(label, here).first->second, here});
      }
    }
  }
}

// Returns the same obstacle on every rank, if any rank's link cannot take its paths.
std::optional<Error> NetworkWireUp::give_paths(const NetworkInfos& network, const PortMap& map) {
  std::vector<PortPairs> paths(infos.all().size());
  for (const PeerInfo& info : infos.all()) {
    if (!infos.is_local(info)) {
      paths[static_cast<std::size_t>(info.rank)] = choose_paths(map, state.rank, info.rank);
    }
  }
  std::optional<Error> own_obstacle;
  try {
    if (nic_link) {
      nic_link->set_paths(paths, network.most_ports());
    }
  } catch (const Error& error) {
    own_obstacle = error;
  }
  // A link has made its queues for one plain port already, so those need no further agreement.
  if (second_port || (network.most_ports() > 1 && bootstrap.has_more_exchanges())) {
    return exchange_paths_infos(own_obstacle);
  }
  if (own_obstacle) {
    throw Error(*own_obstacle);
  }
  return std::nullopt;
}

std::optional<Error> NetworkWireUp::exchange_paths_infos(const std::optional<Error>& own_obstacle) {
  const PathsInfo ours{second_port ? second_port->address : NetworkAddress{},
                       LinkObstacle::from(own_obstacle)};
  std::vector<PathsInfo> all(infos.all().size());
  bootstrap.allgather(bytes_of(ours), std::as_writable_bytes(std::span(all)), deadline);
  std::optional<Error> first_obstacle;
  for (int rank = 0; const PathsInfo& info : all) {
    second_addresses.push_back(info.tcp_address);
    if (!first_obstacle) {
      first_obstacle = info.obstacle.on_rank(rank++);
    }
  }
  return first_obstacle;
}

// Throws on every rank, or on none.
void NetworkWireUp::allow_tcp(const NetworkInfos& network, const Error& why) {
  if (const PeerInfo* unwilling = infos.first_without(kTcp)) {
    throw Error(why.status(), "{}; and rank {}'s WARPLINE_TRANSPORT does not allow tcp", why.what(),
                unwilling->rank);
  }
  state.is_tcp_a_fallback = network.any_has_nic();
  if (const PeerInfo* strict = infos.first_strict(); strict != nullptr && state.is_tcp_a_fallback) {
    throw strict_refusal(strict->rank, kOverTcp, why);
  }
}

// Neighbouring peers mostly have the same obstacle, and then share it.
void NetworkWireUp::note_obstacle(int peer, const Error& why) {
  std::list<Error>& known = state.peers_obstacles;
  if (known.empty() || std::string_view(known.back().what()) != why.what()) {
    known.push_back(why);
  }
  state.peer(peer).why_no_rdma = &known.back();
  state.why_no_rdma = known.front();
}

void NetworkWireUp::start_links(const NetworkInfos& network) {
  const auto rdma_peers = std::ranges::count(by_rdma, true);
  const auto tcp_peers = std::ranges::count(by_tcp, true);
  std::unique_ptr<Link> tcp_link;
  if (tcp_peers != 0) {
    if (infos.first_without(kVerbs | kOfi) == nullptr) {
      state.log.warn("rank {}: {}{}: {}", state.rank,
                     rdma_peers != 0 ? fmt::format("to {} of {} remote peers ", tcp_peers,
                                                   tcp_peers + rdma_peers)
                                     : "",
                     kOverTcp, state.peers_obstacles.front().what());
    }
    tcp_link =
        std::make_unique<tcp::TcpLink>(state.rank, std::move(second_port ? *second_port : *port),
                                       second_port ? second_addresses : network.addresses(), by_tcp,
                                       state.settings, context.progress_thread(), listener);
  }
  if (rdma_peers != 0) {
    start_rdma(network);
  }
  for (std::size_t peer = 0; peer < by_tcp.size(); ++peer) {
    state.peers[peer].link = by_rdma[peer] ? nic_link.get() : tcp_link.get();
  }
  if (rdma_peers != 0 && tcp_peers != 0) {
    links.network = std::make_unique<SplitLink>(std::move(nic_link), std::move(tcp_link), by_rdma);
  } else {
    links.network = tcp_link ? std::move(tcp_link) : std::move(nic_link);
  }
}

void NetworkWireUp::start_rdma(const NetworkInfos& network) {
  nic_link->start(std::move(*port), network.addresses(), by_rdma);
  for (std::unique_ptr<Mover>& mover : nic_link->make_movers()) {
    state.add_mover(std::move(mover));
  }
  if (const std::string why = nic->why_no_transfers(); !why.empty()) {
    state.rdma_name = nic_link->traits.name;
    for (int peer = 0; peer < state.size; ++peer) {
      if (by_rdma[static_cast<std::size_t>(peer)]) {
        note_obstacle(peer, Error(WPL_ERR_UNSUPPORTED, "{}", why));
      }
    }
  }
}

}  // namespace

void connect_network(Context& context, Bootstrap& bootstrap, const PeerInfos& infos,
                     const Deadline& deadline, CommState& state, Links& links,
                     Link::Listener& listener) {
  NetworkWireUp{context, bootstrap, infos, deadline, state, links, listener}.connect();
}

}  // namespace wpl
