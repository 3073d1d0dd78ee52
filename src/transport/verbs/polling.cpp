// How a VerbsLink polls its CQ, and takes the changes that its async task has recorded.
#include <algorithm>
#include <cstring>

#include "transport/verbs/link.hpp"

namespace wpl::verbs {

bool VerbsLink::poll() {
  const bool active = poll_cq() != 0;
  if (armed_ || !with_backlog_.empty() || has_changes_.load(std::memory_order_relaxed))
      [[unlikely]] {
    return poll_slow_path() || active;
  }
  return active;
}

[[gnu::noinline]] bool VerbsLink::poll_slow_path() {
  bool active = deliver_backlog();
  // A CQ event can come after its CQE was polled, and would keep the sleepers awake.
  if (armed_ && queues_.cq.take_notifications()) {
    queues_.cq.request_notification();
    active |= poll_cq() != 0;
  }
  if (has_changes_.load(std::memory_order_relaxed)) {
    take_changes();
    active = true;
  }
  return active;
}

void VerbsLink::set_armed(bool armed) noexcept {
  if (armed && !armed_) {
    queues_.cq.request_notification();
  }
  armed_ = armed;
}

int VerbsLink::poll_cq() {
  std::array<ibv_wc, kPollBatch> cqes;
  const int count = ibv_poll_cq(queues_.cq.get(), kPollBatch, cqes.data());
  if (count != 0) {
    on_cqes(cqes.data(), count);
  }
  return count;
}

[[gnu::noinline]] void VerbsLink::on_cqes(const ibv_wc* cqes, int count) {
  if (count < 0) [[unlikely]] {
    domain_.fail("poll for completions", EIO);
  }
  for (const ibv_wc& cqe : std::span(cqes, static_cast<std::size_t>(count))) {
    const WrId id = WrId::unpack(cqe.wr_id);
    if (id.kind == WrId::Kind::kReceive) [[likely]] {
      on_receive(cqe, id.value);
    } else {
      on_other_cqe(cqe, id);
    }
  }
}

[[gnu::noinline]] void VerbsLink::on_other_cqe(const ibv_wc& cqe, WrId id) {
  const auto peer = static_cast<std::size_t>(id.peer);
  if (id.kind == WrId::Kind::kSend && cqe.status == IBV_WC_SUCCESS) {
    if (!known_[peer]->is_discarding) {
      known_[peer]->tx_queue.on_completion(id.value);
    }
    return;
  }
  const std::lock_guard lock(mutex_);
  Connection& with = *connections_[peer];
  or_fail(with, [&] {
    if (id.kind == WrId::Kind::kSend) {
      throw explain_failure(cqe);
    }
    with.rma.on_completion(id.value, cqe.status);
  });
  if (!ended_.empty()) {
    has_changes_ = true;
  }
}

Error VerbsLink::explain_failure(const ibv_wc& cqe) const {
  const std::string& port = domain_.port.name;
  if (!domain_.is_active()) {
    return {WPL_ERR_PEER_LOST, "the port {} is down", port};
  }
  if (cqe.status == IBV_WC_RETRY_EXC_ERR) {
    return {WPL_ERR_PEER_LOST,
            "its NIC does not answer {} (GID index {}); see WARPLINE_NIC, WARPLINE_GID_INDEX and "
            "WARPLINE_NETWORK_TIMEOUT, or leave verbs out of WARPLINE_TRANSPORT",
            port, domain_.port.gid_index};
  }
  return {WPL_ERR_DEVICE, "{} reports \"{}\" (vendor code {:#x})", port,
          api().wc_status_str(cqe.status), cqe.vendor_err};
}

// ---- Frames ------------------------------------------------------------------------------------

[[gnu::always_inline]] inline void VerbsLink::on_receive(const ibv_wc& cqe, std::uint32_t buffer) {
  std::uint32_t rank = 0;
  std::memcpy(&rank, queues_.srq.data(buffer) + offsetof(SendHeader, rank), sizeof rank);
  Connection* from = rank < known_.size() ? known_[rank] : nullptr;
  if (from == nullptr || from->verified_qp_number != cqe.qp_num || cqe.status != IBV_WC_SUCCESS ||
      cqe.byte_len < sizeof(SendHeader)) [[unlikely]] {
    from = identify(cqe, rank);
  }
  const Connection::Received received{buffer, cqe.byte_len};
  if (from == nullptr || from->is_discarding ||
      (from->backlog.empty() && try_deliver(*from, received))) [[likely]] {
    queues_.srq.give_back(buffer);
    return;
  }
  from->backlog.push_back(received);
  if (from->backlog.size() == 1) {
    with_backlog_.push_back(from);
  }
}

// Finds the connection for the first CQE from a peer. For a failed or malformed one, returns null.
[[gnu::noinline]] Connection* VerbsLink::identify(const ibv_wc& cqe, std::uint32_t rank) {
  const std::lock_guard lock(mutex_);
  const auto owner = std::find_if(used_.rbegin(), used_.rend(), [&](const Connection* each) {
    return each->qp_number() == cqe.qp_num;
  });
  if (owner == used_.rend()) {
    return nullptr;
  }
  Connection& from = **owner;
  if (cqe.status != IBV_WC_SUCCESS) {
    or_fail(from, [&] { throw explain_failure(cqe); });
    return nullptr;
  }
  if (cqe.byte_len < sizeof(SendHeader) || rank != static_cast<std::uint32_t>(from.peer)) {
    refuse_malformed(from);
    return nullptr;
  }
  from.verified_qp_number = cqe.qp_num;
  return known_[rank] = &from;
}

void VerbsLink::refuse_malformed(Connection& from) noexcept {
  or_fail(from, [] { throw Error(WPL_ERR_PROTOCOL, "it sent a malformed frame header"); });
  from.is_discarding = true;
}

[[gnu::always_inline]] inline bool VerbsLink::try_deliver(Connection& from,
                                                          Connection::Received received) {
  const std::byte* const data = queues_.srq.data(received.buffer);
  SendHeader header{};
  std::memcpy(&header, data, sizeof header);
  const auto bytes = static_cast<std::uint32_t>(received.bytes - sizeof header);
  if ((header.type != SendType::kLast && header.type != SendType::kPiece) || !from.joined.empty())
      [[unlikely]] {
    return try_deliver_part(from, header, {data + sizeof header, bytes});
  }
  return listener_->on_frame(from.peer, header.kind, header.word, data + sizeof header, bytes) !=
         FrameResult::kLater;
}

[[gnu::noinline]] bool VerbsLink::try_deliver_part(Connection& from, const SendHeader& header,
                                                   std::span<const std::byte> payload) {
  if (header.type == SendType::kNothing) {
    return true;
  }
  std::vector<std::byte>& joined = from.joined;
  const std::size_t before = joined.size();
  if (header.type > SendType::kMore || before + payload.size() > kFrameBytes) {
    const std::lock_guard lock(mutex_);
    refuse_malformed(from);
    return true;
  }
  joined.insert(joined.end(), payload.begin(), payload.end());
  if (header.type == SendType::kMore) {
    return true;
  }
  const FrameResult result = listener_->on_frame(from.peer, header.kind, header.word, joined.data(),
                                                 static_cast<std::uint32_t>(joined.size()));
  joined.resize(result == FrameResult::kLater ? before : 0);
  return result != FrameResult::kLater;
}

bool VerbsLink::deliver_backlog() {
  bool active = false;
  for (std::size_t i = 0; i < with_backlog_.size();) {
    Connection& from = *with_backlog_[i];
    std::deque<Connection::Received>& waiting = from.backlog;
    for (; !waiting.empty() && (from.is_discarding || try_deliver(from, waiting.front()));
         active = true) {
      queues_.srq.give_back(waiting.front().buffer);
      waiting.pop_front();
    }
    if (!waiting.empty()) {
      ++i;
      continue;
    }
    with_backlog_.erase(with_backlog_.begin() + static_cast<std::ptrdiff_t>(i));
    if (from.is_loss_pending) {
      report_loss(from);
    }
  }
  return active;
}

// ---- Changes -----------------------------------------------------------------------------------

// Completions and the listener may call the link, so the lock is given up for each.
void VerbsLink::take_changes() {
  for (;;) {
    std::unique_lock lock(mutex_);
    if (NicTransfer* transfer = ended_.front()) {
      static_cast<void>(RmaQp::remove(*transfer));
      const std::optional<Error> failure = transfer->failure;
      lock.unlock();
      transfer->completion->complete(failure ? &*failure : nullptr);
    } else if (!changed_.empty()) {
      Connection& connection = *changed_.back();
      changed_.pop_back();
      take_changes(connection, lock);
    } else {
      has_changes_ = false;
      if (std::exchange(bell_is_ringing_, false)) {
        change_bell_.clear();
      }
      const std::size_t peers_in_use = used_.size();
      lock.unlock();
      queues_.srq.grow_for(peers_in_use);
      return;
    }
  }
}

void VerbsLink::take_changes(Connection& connection, std::unique_lock<std::mutex>& lock) {
  connection.announced = false;
  known_[static_cast<std::size_t>(connection.peer)] = &connection;
  connection.open_qp = connection.is_ready() && !connection.is_closed() ? connection.qp() : nullptr;
  if (!connection.failure || connection.is_loss_pending) {
    return;
  }
  lock.unlock();
  // Its QP has been halted, so the CQEs of its last frames are in the CQ by now.
  for (int polled = 0; polled < queues_.cq.capacity() && poll_cq() != 0;) {
    polled += kPollBatch;
  }
  connection.is_loss_pending = true;
  if (connection.backlog.empty()) {
    report_loss(connection);
  }
}

}  // namespace wpl::verbs
