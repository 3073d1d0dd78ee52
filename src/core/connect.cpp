// Making a comm: the ranks swap cards through the bootstrap, and each peer is given a link.
#include "core/cards.hpp"
#include "core/comm.hpp"
#include "sys/socket.hpp"
#include "transport/cuda_ipc/mover.hpp"
#include "transport/shm/link.hpp"
#include "transport/shm/single_copy.hpp"
#include "transport/tcp/link.hpp"

namespace wpl {

void Comm::connect(Bootstrap& bootstrap, const Deadline& deadline) {
  shm::Mesh mesh;
  const Cards cards(bootstrap, parts_.settings, mesh.address(), deadline);
  crowded_ = cards.is_crowded();
  if (cards.needs_network()) {
    connect_network(cards, bootstrap, deadline);
  }
  connect_locally(cards, std::move(mesh), deadline);

  int local_peers = -1;
  for (const Card& card : cards.all()) {
    Peer& other = parts_.peer(card.rank);
    other.is_local = cards.is_local(card);
    other.contacted = other.is_local;
    other.link = other.is_local ? local_.get() : network_.get();
    other.unexpected_limit_bytes = card.unexpected_limit_bytes;
    other.eager_limit_bytes = static_cast<std::uint32_t>(
        std::min(parts_.settings.eager_limit_bytes,
                 longest_eager_bytes(*other.link, card.unexpected_limit_bytes)));
    for (Flow& flow : other.flows) {
      flow.credit = card.unexpected_limit_bytes;
    }
    local_peers += other.is_local ? 1 : 0;
  }
  has_local_peer_ = local_peers != 0;
  parts_.log.info("rank {} of {} reaches {} peers by shm and {} by tcp{}", rank(), size(),
                  local_peers, size() - 1 - local_peers,
                  crowded_ ? "; there are more ranks than processors, so waits will not spin" : "");
}

void Comm::connect_locally(const Cards& cards, shm::Mesh mesh, const Deadline& deadline) {
  const Settings& settings = parts_.settings;
  std::vector<shm::Member> members;
  std::vector<Secret> processes;
  for (const Card& card : cards.all()) {
    processes.push_back(card.process);
    if (cards.is_local(card)) {
      members.push_back({card.rank, card.shm});
    }
  }
  auto link = std::make_unique<shm::ShmLink>(rank(), size(),
                                             std::move(mesh).connect(rank(), members, deadline),
                                             events_, static_cast<Link::Listener&>(*this));
  const auto add_mover = [&](std::unique_ptr<Mover> mover) {
    const auto id = static_cast<std::size_t>(mover->traits.id);
    parts_.movers.at(id) = std::move(mover);
  };
  if (settings.single_copy != Switch::kOff) {
    add_mover(std::make_unique<shm::SingleCopy>(rank(), size(), *link));
  }
  Accelerator* accelerator = context_->accelerator();
  if (accelerator != nullptr && (settings.transports & kCudaIpc) != 0) {
    add_mover(std::make_unique<cuda_ipc::IpcMover>(rank(), std::move(processes), *accelerator,
                                                   context_->mappings(), parts_.copier));
  }
  local_ = std::move(link);
}

// A second exchange, so that a job on one machine never listens on the network.
void Comm::connect_network(const Cards& cards, Bootstrap& bootstrap, const Deadline& deadline) {
  NetworkPort port(parts_.settings, cards.is_on_one_host());
  std::vector<NetworkAddress> addresses(cards.all().size());
  bootstrap.allgather(bytes_of(port.address), std::as_writable_bytes(std::span(addresses)),
                      deadline);
  std::vector<bool> served;
  for (const Card& card : cards.all()) {
    served.push_back(!cards.is_local(card));
  }
  network_ = std::make_unique<tcp::TcpLink>(rank(), std::move(port), std::move(addresses), served,
                                            parts_.settings, context_->progress_thread(),
                                            static_cast<Link::Listener&>(*this));
}

}  // namespace wpl
