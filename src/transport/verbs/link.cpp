// How a VerbsLink starts, sends, and serves its movers.
#include "transport/verbs/link.hpp"

#include <cstring>

#include "transport/verbs/gid.hpp"
#include "transport/verbs/probe.hpp"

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

VerbsLink::VerbsLink(Domain& domain, RegistrationCache& mr_cache, const Settings& settings,
                     int rank, int size, AsyncTaskRunner& async_tasks, Link::Listener& listener)
    : NicLink(kTraits),
      NicLifeCycle("RDMA", rank, static_cast<std::size_t>(size), settings, async_tasks, listener),
      domain_(domain),
      mr_cache_(mr_cache),
      queues_(domain, settings, size - 1, async_tasks),
      known_(connections_.size()) {
  // Adding to these must never fail. Untouched, the room takes no memory.
  changed_.reserve(connections_.size());
  with_backlog_.reserve(connections_.size());
}

VerbsLink::~VerbsLink() {
  async_tasks_.remove(*this);
  domain_.unsubscribe(*this);
  mr_cache_.drop_idle();
  connections_.clear();  // Their QPs must go before the CQ and the SRQ.
}

std::string VerbsLink::fabric() const {
  const bool ethernet = domain_.port.attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
  return ethernet ? "RoCE"
                  : fmt::format("InfiniBand partition {:#06x}", domain_.port.partition.key);
}

std::string VerbsLink::port_address() const {
  return fmt::format("{} at {}", domain_.port.name, format_gid(domain_.port.gid));
}

std::unique_ptr<PortProbe> VerbsLink::make_probe(Duration patience) {
  return std::make_unique<VerbsProbe>(domain_, settings_, patience);
}

void VerbsLink::start(NetworkPort port, std::vector<NetworkAddress> addresses,
                      const std::vector<bool>& served) {
  start_connection_manager(std::move(port), std::move(addresses), served);
  domain_.subscribe(*this);
  async_tasks_.add(*this);
}

std::unique_ptr<Connection> VerbsLink::make_connection(int peer) {
  auto made = std::make_unique<Connection>(queues_, peer, ended_);
  if (fatal_error_) {
    or_fail(*made, [&] { throw Error(*fatal_error_); });
  }
  return made;
}

void VerbsLink::contact(int peer) {
  const std::lock_guard lock(mutex_);
  static_cast<void>(contacted(peer));
}

bool VerbsLink::is_connected(int peer) const noexcept {
  const std::lock_guard lock(mutex_);
  const Connection* const with = find_connection(peer);
  return with != nullptr && with->is_ready();
}

// ---- Frames ------------------------------------------------------------------------------------

bool VerbsLink::try_send(int peer, std::uint8_t kind, std::uint64_t word, const std::byte* payload,
                         std::uint32_t bytes) noexcept {
  const SendHeader header{static_cast<std::uint32_t>(rank_), kind, SendType::kLast, 0, word};
  Connection* to = known_[static_cast<std::size_t>(peer)];
  if (!is_surely_open(to) || !to->tx_queue.can_inline(bytes)) [[unlikely]] {
    return try_send_buffered(peer, header, {payload, bytes});
  }
  if (const int code = to->tx_queue.post_inline(to->open_qp, header, payload, bytes)) [[unlikely]] {
    on_post_refused(*to, code);
    return false;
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
  if (is_surely_open(to)) {
    const std::optional<int> code = to->tx_queue.try_post(to->open_qp, header, payload);
    if (code && *code != 0) {
      on_post_refused(*to, *code);
    }
    return code == 0;
  }
  const std::lock_guard lock(mutex_);
  try {
    to = &contacted(peer);
  } catch (const std::bad_alloc&) {
    async_tasks_.count_shortage();
    return false;
  }
  if (!to->is_ready()) {
    return false;
  }
  bool taken = false;
  or_fail(*to, [&] {
    to->open_qp = to->qp();
    taken = to->try_post(header, payload);
  });
  return taken;
}

[[gnu::noinline]] void VerbsLink::on_post_refused(Connection& to, int code) noexcept {
  const std::lock_guard lock(mutex_);
  or_fail(to, [&] { domain_.fail("post a send", code); });
}

// ---- Transfers ---------------------------------------------------------------------------------

std::vector<std::unique_ptr<Mover>> VerbsLink::make_movers() {
  return make_nic_movers(*this, mr_cache_, cache_watch_, "verbs/get", "verbs/put",
                         sizeof(RemoteKey));
}

void VerbsLink::write_key(const Registration& memory, std::uint32_t epoch, std::byte* key) {
  const auto& region = static_cast<const MemoryRegion&>(memory);
  const RemoteKey exposed{region.rkey, epoch, region.shift};
  std::memcpy(key, &exposed, sizeof exposed);
}

RmaDriver::Key VerbsLink::read_key(const std::byte* key) const noexcept {
  RemoteKey theirs{};
  std::memcpy(&theirs, key, sizeof theirs);
  return {theirs.rkey, theirs.shift, theirs.epoch};
}

std::uint32_t VerbsLink::current_epoch(int peer) {
  const std::lock_guard lock(mutex_);
  return contacted(peer).rma.epoch();
}

void VerbsLink::start_transfer(NicTransfer& transfer) {
  if (transfer.epoch == RemoteKey::kAnyEpoch) {
    transfer.epoch = current_epoch(transfer.peer);
  }
  // A write's CQE says only that the peer's NIC has the data. So the last segment reads a byte
  // back, which is answered once the data is in memory.
  if (transfer.writes) {
    const NicTransfer::Segment last = transfer.segments.back();
    const SendBufferPool& pool = queues_.send_buffers;
    transfer.segments.push_back(
        {pool.scratch(), last.remote + last.bytes - 1, 1, &pool.scratch_memory(), last.key});
  }
  const std::lock_guard lock(mutex_);
  Connection& with = contacted(transfer.peer);
  or_fail(with, [&] { with.rma.start(transfer); });
  if (!ended_.empty()) {
    announce(with);
  }
}

void VerbsLink::stop_transfer(NicTransfer& transfer) noexcept {
  const std::lock_guard lock(mutex_);
  if (RmaQp::remove(transfer)) {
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
    with.rma.reset_qp();
    announce(with);
    async_tasks_.nudge();  // The control message may not have fitted in the socket.
  });
}

}  // namespace wpl::verbs
