#include "core/wireup/connect.hpp"

#include "core/wireup/network_info.hpp"
#include "core/wireup/peer_info.hpp"
#include "core/wireup/reachability.hpp"
#include "transport/cuda_ipc/mover.hpp"
#include "transport/shm/link.hpp"
#include "transport/shm/single_copy.hpp"
#include "transport/tcp/link.hpp"

namespace wpl {
namespace {

Error forbidden_by(const PeerInfo& info, std::string_view transport) {
  return {WPL_ERR_UNSUPPORTED, "rank {}'s WARPLINE_TRANSPORT does not allow {}", info.rank,
          transport};
}

struct WireUp {
  void connect();
  void connect_locally(const PeerInfos& infos, shm::Mesh mesh);
  void connect_network(const PeerInfos& infos);
  [[nodiscard]] std::unique_ptr<NicLink> try_make_nic_link(const PeerInfos& infos,
                                                           std::optional<Error>& why_not);

  Context& context;
  Bootstrap& bootstrap;
  const Deadline& deadline;
  CommState& state;
  Links& links;
  Link::Listener& listener;
};

void WireUp::connect() {
  shm::Mesh mesh;
  const PeerInfos infos(bootstrap, state.settings, mesh.address(), context.fd_server().address(),
                        deadline);
  state.identity = infos.all().front().shm.name.words[0];
  state.is_crowded = infos.is_crowded();
  if (infos.needs_network()) {
    connect_network(infos);
    state.has_network = true;
  }
  connect_locally(infos, std::move(mesh));

  const std::vector<int> machines = infos.machines();
  int local_peers = -1;
  for (const PeerInfo& info : infos.all()) {
    Peer& other = state.peer(info.rank);
    other.machine = machines[static_cast<std::size_t>(info.rank)];
    other.is_local = infos.is_local(info);
    other.process = info.process;
    other.fd_server = info.fd_server;
    other.contacted = other.is_local;
    other.is_strict = info.strict != 0;
    other.link = other.is_local ? links.local.get() : links.network.get();
    other.unexpected_limit_bytes = info.unexpected_limit_bytes;
    other.eager_limit_bytes = static_cast<std::uint32_t>(
        std::min(state.settings.eager_limit_bytes,
                 longest_eager_bytes(*other.link, info.unexpected_limit_bytes)));
    for (Flow& flow : other.flows) {
      flow.credit = info.unexpected_limit_bytes;
    }
    local_peers += other.is_local ? 1 : 0;
  }
  links.has_local_peer = local_peers != 0;
  state.log.info(
      "rank {} of {} reaches {} peers by shm and {} by {}{}", state.rank, state.size, local_peers,
      state.size - 1 - local_peers, links.network ? links.network->traits.name : "a network",
      state.is_crowded ? "; there are more ranks than processors, so waits will not spin" : "");
}

void WireUp::connect_locally(const PeerInfos& infos, shm::Mesh mesh) {
  const Settings& settings = state.settings;
  std::vector<shm::Member> members;
  std::vector<MemoryOwner> owners;
  for (const PeerInfo& info : infos.all()) {
    owners.push_back({info.process, info.fd_server});
    if (infos.is_local(info)) {
      members.push_back({info.rank, info.shm});
    }
  }
  auto link = std::make_unique<shm::ShmLink>(state.rank, state.size,
                                             std::move(mesh).connect(state.rank, members, deadline),
                                             links.events, context.futex_holder(), listener);
  if (settings.single_copy != Switch::kOff) {
    state.add_mover(std::make_unique<shm::SingleCopy>(state.rank, state.size, *link));
  }
  if (context.accelerator() != nullptr && (settings.transports & kCudaIpc) != 0) {
    state.add_mover(
        std::make_unique<cuda_ipc::IpcMover>(std::move(owners), context.ipc(), state.copier));
  }
  links.local = std::move(link);
}

std::unique_ptr<NicLink> WireUp::try_make_nic_link(const PeerInfos& infos,
                                                   std::optional<Error>& why_not) {
  if (const PeerInfo* unwilling = infos.first_without(kVerbs | kOfi)) {
    why_not = forbidden_by(*unwilling, "verbs or ofi");
    return nullptr;
  }
  try {
    Nic* const nic = context.nic(why_not);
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

// Addresses go in a second exchange, so that a job on one machine never listens or opens a NIC.
void WireUp::connect_network(const PeerInfos& infos) {
  std::optional<Error> own_obstacle;
  std::unique_ptr<NicLink> nic_link = try_make_nic_link(infos, own_obstacle);
  const bool nic_allowed = infos.first_without(kVerbs | kOfi) == nullptr;
  std::optional<Error> why_no_nic;
  const bool has_nic = nic_allowed && context.nic(why_no_nic) != nullptr;
  NetworkPort port(state.settings, infos.is_on_one_host());
  const NetworkInfos network(bootstrap, port.address, nic_link ? nic_link->fabric() : "",
                             nic_link ? nic_link->port_address() : "", has_nic, own_obstacle,
                             deadline);
  std::vector<bool> served;
  for (const PeerInfo& info : infos.all()) {
    served.push_back(!infos.is_local(info));
  }
  std::optional<Error> obstacle = network.why_no_rdma();
  // A link without a port address has no probe, and a port is sure to reach itself.
  if (!obstacle && !nic_link->port_address().empty() &&
      !(infos.is_on_one_host() && network.have_one_port())) {
    obstacle = find_unreachable_ports(bootstrap, *nic_link, network, infos.machines(),
                                      state.settings.network_timeout, deadline);
  }
  if (!obstacle) {
    nic_link->start(std::move(port), network.addresses(), served);
    for (std::unique_ptr<Mover>& mover : nic_link->make_movers()) {
      state.add_mover(std::move(mover));
    }
    if (const std::string why = context.nic(why_no_nic)->why_no_transfers(); !why.empty()) {
      state.why_no_rdma = Error(WPL_ERR_UNSUPPORTED, "{}", why);
      state.rdma_name = nic_link->traits.name;
    }
    links.network = std::move(nic_link);
    return;
  }
  if (const PeerInfo* unwilling = infos.first_without(kTcp)) {
    throw Error(obstacle->status(), "{}; and rank {}'s WARPLINE_TRANSPORT does not allow tcp",
                obstacle->what(), unwilling->rank);
  }
  state.why_no_rdma = obstacle;
  state.is_tcp_a_fallback = network.any_has_nic();
  constexpr std::string_view kOverTcp = "the network is TCP, not RDMA";
  if (const PeerInfo* strict = infos.first_strict(); strict != nullptr && state.is_tcp_a_fallback) {
    throw strict_refusal(strict->rank, kOverTcp, *obstacle);
  }
  if (nic_allowed) {
    state.log.warn("rank {}: {}: {}", state.rank, kOverTcp, obstacle->what());
  }
  links.network =
      std::make_unique<tcp::TcpLink>(state.rank, std::move(port), network.addresses(), served,
                                     state.settings, context.progress_thread(), listener);
}

}  // namespace

void wire_up(Context& context, Bootstrap& bootstrap, const Deadline& deadline, CommState& state,
             Links& links, Link::Listener& listener) {
  WireUp{context, bootstrap, deadline, state, links, listener}.connect();
}

}  // namespace wpl
