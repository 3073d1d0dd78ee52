#include "core/wireup/connect.hpp"

#include "core/wireup/network.hpp"
#include "core/wireup/peer_info.hpp"
#include "transport/cuda_ipc/mover.hpp"
#include "transport/shm/link.hpp"
#include "transport/shm/single_copy.hpp"

namespace wpl {
namespace {

struct WireUp {
  void connect();
  void connect_locally(const PeerInfos& infos, shm::Mesh mesh);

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
    connect_network(context, bootstrap, infos, deadline, state, links, listener);
    state.has_network = true;
  }
  connect_locally(infos, std::move(mesh));

  const std::vector<int> machines = infos.machines();
  int local_peers = -1;
  int other_peers = 0;  // These are remote, and not on the link that names the network.
  for (const PeerInfo& info : infos.all()) {
    Peer& other = state.peer(info.rank);
    other.machine = machines[static_cast<std::size_t>(info.rank)];
    other.is_local = infos.is_local(info);
    other.process = info.process;
    other.fd_server = info.fd_server;
    other.contacted = other.is_local;
    other.is_strict = info.strict != 0;
    other.link = other.is_local ? links.local.get() : other.link;
    other.unexpected_limit_bytes = info.unexpected_limit_bytes;
    other.eager_limit_bytes = static_cast<std::uint32_t>(
        std::min(state.settings.eager_limit_bytes,
                 longest_eager_bytes(*other.link, info.unexpected_limit_bytes)));
    for (Flow& flow : other.flows) {
      flow.credit = info.unexpected_limit_bytes;
    }
    local_peers += other.is_local ? 1 : 0;
    other_peers += !other.is_local && other.link->traits.name != links.network->traits.name ? 1 : 0;
  }
  links.has_local_peer = local_peers != 0;
  state.log.info(
      "rank {} of {} reaches {} peers by shm and {} by {}{}{}", state.rank, state.size, local_peers,
      state.size - 1 - local_peers - other_peers,
      links.network ? links.network->traits.name : "a network",
      other_peers != 0 ? fmt::format(", and {} by RDMA", other_peers) : "",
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

}  // namespace

void wire_up(Context& context, Bootstrap& bootstrap, const Deadline& deadline, CommState& state,
             Links& links, Link::Listener& listener) {
  WireUp{context, bootstrap, deadline, state, links, listener}.connect();
}

}  // namespace wpl
