// How a VerbsLink starts, sends, and serves its movers.
#include "transport/verbs/link.hpp"

#include <cstring>

#include "transport/verbs/gid.hpp"
#include "transport/verbs/probe.hpp"
#include "transport/verbs/region_set.hpp"

namespace wpl::verbs {
namespace {

constexpr Link::Traits kTraits{
    .name = "verbs",
    .inline_path = "verbs/inline",
    .buffered_path = "verbs/buffered",
    .streamed_path = "verbs/stream",
    .staged_path = "verbs/staged",
    .gdrcopy_path = "verbs/gdrcopy",
    .stream_frame_bytes = SendBufferPool::kMostAtOnce * kBufferPayloadBytes,
    .poll_period = 16};
static_assert(kTraits.stream_frame_bytes >= kFrameBytes);

}  // namespace

VerbsLink::VerbsLink(Domains& domains, RegistrationCache& mr_cache, const Settings& settings,
                     int rank, int size, AsyncTaskRunner& async_tasks, Link::Listener& listener)
    : NicLink(kTraits),
      NicLifeCycle("RDMA", rank, static_cast<std::size_t>(size), settings, async_tasks, listener),
      domains_(domains),
      nearest_(domains.nearest()),
      mr_cache_(mr_cache),
      known_(connections_.size()) {
  // If the usual queues cannot be made, the comm learns that before it probes any port.
  queues_[nearest_.front()] =
      std::make_unique<Queues>(domains[nearest_.front()], settings, size - 1);
  // Adding to these must never fail. Untouched, the room takes no memory.
  changed_.reserve(connections_.size());
  with_backlog_.reserve(connections_.size());
}

VerbsLink::~VerbsLink() {
  async_tasks_.remove(*this);
  for (const Queues* queues : polled_) {
    domains_[queues->domain.index].unsubscribe(*this);
  }
  mr_cache_.drop_idle();
  connections_.clear();  // Their QPs must go before the CQ and the SRQ.
}

std::string VerbsLink::fabric() const {
  const Port& port = domains_[nearest_.front()].port;
  const bool ethernet = port.attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
  return ethernet ? "RoCE" : fmt::format("InfiniBand partition {:#06x}", port.partition.key);
}

std::vector<PortInfo> VerbsLink::ports() const {
  std::vector<PortInfo> infos(domains_.size());
  for (std::size_t index = 0; index < infos.size(); ++index) {
    const Port& port = domains_[index].port;
    PortInfo& info = infos[index];
    fmt::format_to_n(info.address.data(), info.address.size(), "{} at {}", port.name,
                     format_gid(port.gid));
    info.is_bond = port.is_bond ? 1 : 0;
  }
  for (std::uint8_t preference = 0; const std::size_t index : nearest_) {
    infos[index].preference = ++preference;
  }
  return infos;
}

std::unique_ptr<PortProbe> VerbsLink::make_probe(Duration patience) {
  return std::make_unique<VerbsProbe>(domains_, settings_, patience);
}

void VerbsLink::set_paths(const std::vector<PortPairs>& by_rank, std::size_t most_ports) {
  paths_ = by_rank;
  key_bytes_ = RemoteKey::bytes_for(most_ports);
  std::array<int, kMostPorts> counts{};
  for (const PortPairs& pairs : paths_) {
    for (const PortPair pair : pairs) {
      ++counts[pair.local];
    }
  }
  for (std::size_t port = 0; port < domains_.size(); ++port) {
    if (counts[port] == 0) {
      queues_[port].reset();
    } else {
      open_queues(port, counts[port]);
    }
  }
}

void VerbsLink::open_queues(std::size_t port, int paths) {
  std::unique_ptr<Queues>& queues = queues_[port];
  if (!queues || queues->most_paths < paths) {
    queues.reset();
    queues = std::make_unique<Queues>(domains_[port], settings_, paths);
  }
  add_to_epoll(epoll_, queues->cq.fd());
  polled_.push_back(queues.get());
  domains_.note_in_use(PortSet{1} << port);
}

void VerbsLink::start(NetworkPort port, std::vector<NetworkAddress> addresses,
                      const std::vector<bool>& served) {
  start_connection_manager(std::move(port), std::move(addresses), served);
  for (const Queues* queues : polled_) {
    domains_[queues->domain.index].subscribe(*this);
  }
  async_tasks_.add(*this);
}

std::unique_ptr<Connection> VerbsLink::make_connection(int peer) {
  PathTable table{peer, settings_, connector_, {}};
  for (const PortPair pair : paths_[static_cast<std::size_t>(peer)]) {
    Queues* const queues = queues_[pair.local].get();
    table.paths.push_back({queues, queues->cq.take_share()});
  }
  return std::make_unique<Connection>(std::move(table), ended_);
}

void VerbsLink::contact(int peer) {
  const std::lock_guard lock(mutex_);
  static_cast<void>(contacted(peer));
}

bool VerbsLink::is_connected(int peer) const noexcept {
  const std::lock_guard lock(mutex_);
  const Connection* const with = find_connection(peer);
  return with != nullptr && with->frames.is_ready();
}

// ---- Frames ------------------------------------------------------------------------------------

bool VerbsLink::try_send(int peer, std::uint8_t kind, std::uint64_t word, const std::byte* payload,
                         std::uint32_t bytes) noexcept {
  const SendHeader header{static_cast<std::uint32_t>(rank_), kind, SendType::kLast, 0, word};
  Connection* to = known_[static_cast<std::size_t>(peer)];
  if (!is_surely_open(to) || !to->frames.tx_queue.can_inline(bytes)) [[unlikely]] {
    return try_send_buffered(peer, header, {payload, bytes});
  }
  FrameQp& frames = to->frames;
  if (const int code = frames.tx_queue.post_inline(frames.open_qp, header, payload, bytes))
      [[unlikely]] {
    return on_post_refused(*to, code);
  }
  return true;
}

bool VerbsLink::try_stream(int peer, std::uint8_t kind, std::uint64_t word,
                           const std::byte* payload, std::uint32_t bytes) noexcept {
  return try_send_buffered(
      peer, {static_cast<std::uint32_t>(rank_), kind, SendType::kPiece, 0, word}, {payload, bytes});
}

[[gnu::noinline]] bool VerbsLink::try_send_buffered(int peer, const SendHeader& header,
                                                    std::span<const std::byte> payload) noexcept {
  Connection*& to = known_[static_cast<std::size_t>(peer)];
  if (!is_surely_open(to)) {
    const std::lock_guard lock(mutex_);
    try {
      to = &contacted(peer);
    } catch (const std::bad_alloc&) {
      async_tasks_.count_shortage();
      return false;
    }
    bool is_open = false;
    or_fail(*to, [&] { is_open = to->frames.try_open(); });
    if (!is_open) {
      return false;
    }
  }
  const std::optional<int> code = to->frames.tx_queue.try_post(to->frames.open_qp, header, payload);
  return code && (*code == 0 || on_post_refused(*to, *code));
}

// Returns whether the frame has been taken. It is in the TxQueue, so it goes on the next path, if
// there is one.
[[gnu::noinline]] bool VerbsLink::on_post_refused(Connection& to, int code) noexcept {
  const std::lock_guard lock(mutex_);
  update(to, [&] {
    if (to.frames.must_settle()) {
      return;
    }
    try {
      to.domain_of(to.frames.path()).fail("post a send", code);
    } catch (const Error& why) {
      to.lose_path(to.frames.path(), why);
    }
  });
  return !to.is_closed();
}

// ---- Transfers ---------------------------------------------------------------------------------

std::vector<std::unique_ptr<Mover>> VerbsLink::make_movers() {
  return make_nic_movers(*this, mr_cache_, cache_watch_, "verbs/get", "verbs/put", key_bytes_);
}

PortSet VerbsLink::ports_for(int peer) const noexcept {
  PortSet ports = 0;
  for (const PortPair pair : paths_[static_cast<std::size_t>(peer)]) {
    ports |= PortSet{1} << pair.local;
  }
  return ports;
}

void VerbsLink::bind_memory(const Registration& memory, PortSet ports) {
  static_cast<const RegionSet&>(memory).extend_to(ports);
}

void VerbsLink::write_key(const Registration& memory, std::uint32_t epoch, std::byte* key) {
  const RemoteKey exposed = static_cast<const RegionSet&>(memory).remote_key(epoch);
  std::memcpy(key, &exposed, key_bytes_);
}

RmaDriver::Key VerbsLink::read_key(int peer, const std::byte* key) const noexcept {
  RemoteKey theirs{};
  std::memcpy(&theirs, key, key_bytes_);
  Key read{0, theirs.shift, theirs.epoch};
  for (std::size_t path = 0; const PortPair pair : paths_[static_cast<std::size_t>(peer)]) {
    read.rkeys[path++] = theirs.rkeys[pair.remote];
  }
  return read;
}

std::uint32_t VerbsLink::current_epoch(int peer) {
  const std::lock_guard lock(mutex_);
  return contacted(peer).rma.epoch();
}

void VerbsLink::start_transfer(NicTransfer& transfer) {
  if (transfer.epoch == RemoteKey::kAnyEpoch) {
    transfer.epoch = current_epoch(transfer.peer);
  }
  const std::lock_guard lock(mutex_);
  Connection& with = contacted(transfer.peer);
  update(with, [&] { with.rma.start(transfer); });
}

void VerbsLink::stop_transfer(NicTransfer& transfer) noexcept {
  const std::lock_guard lock(mutex_);
  if (RmaQps::remove(transfer)) {
    reset_rma(*find_connection(transfer.peer));
  }
}

void VerbsLink::end_epoch(int peer, std::uint32_t epoch) noexcept {
  const std::lock_guard lock(mutex_);
  Connection& with = *find_connection(peer);
  if (with.rma.epoch() == epoch) {
    reset_rma(with);
  }
}

void VerbsLink::reset_rma(Connection& with) noexcept {
  or_fail(with, [&] {
    with.rma.reset();
    announce(with);
    async_tasks_.nudge();  // The control message may not have fitted in the socket.
  });
}

}  // namespace wpl::verbs
