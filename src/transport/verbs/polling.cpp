// How a VerbsLink polls its CQs, and takes the changes that its async task has recorded.
#include <algorithm>
#include <cstring>

#include "transport/verbs/link.hpp"

namespace wpl::verbs {
namespace {

Error explain_failure(const Domain& domain, const ibv_wc& cqe) {
  const std::string& port = domain.port.name;
  if (!domain.is_active()) {
    return {WPL_ERR_PEER_LOST, "the port {} is down", port};
  }
  if (cqe.status == IBV_WC_RETRY_EXC_ERR) {
    return {WPL_ERR_PEER_LOST,
            "its NIC does not answer {} (GID index {}); see WARPLINE_NIC, WARPLINE_GID_INDEX and "
            "WARPLINE_NETWORK_TIMEOUT, or leave verbs out of WARPLINE_TRANSPORT",
            port, domain.port.gid_index};
  }
  return {WPL_ERR_DEVICE, "{} reports \"{}\" (vendor code {:#x})", port,
          api().wc_status_str(cqe.status), cqe.vendor_err};
}

}  // namespace

bool VerbsLink::poll() {
  const bool active = poll_cqs() != 0;
  if (armed_ || is_resending_ || !with_backlog_.empty() ||
      has_changes_.load(std::memory_order_relaxed)) [[unlikely]] {
    return poll_slow_path() || active;
  }
  return active;
}

[[gnu::noinline]] bool VerbsLink::poll_slow_path() {
  bool active = deliver_backlog();
  // A CQ event can come after its CQE was polled, and would keep the sleepers awake.
  for (const Queues* queues : polled_) {
    if (armed_ && queues->cq.take_notifications()) {
      queues->cq.request_notification();
      active |= poll_cqs() != 0;
    }
  }
  if (has_changes_.load(std::memory_order_relaxed)) {
    take_changes();
    active = true;
  }
  if (is_resending_) {
    reopen_all();
    active |= !is_resending_;
  }
  return active;
}

void VerbsLink::set_armed(bool armed) noexcept {
  if (armed && !armed_) {
    for (const Queues* queues : polled_) {
      queues->cq.request_notification();
    }
  }
  armed_ = armed;
}

int VerbsLink::poll_cqs() {
  int total = 0;
  for (Queues* queues : polled_) {
    std::array<ibv_wc, kPollBatch> cqes;
    if (const int count = ibv_poll_cq(queues->cq.get(), kPollBatch, cqes.data()); count != 0) {
      on_cqes(*queues, cqes.data(), count);
      total += count;
    }
  }
  return total;
}

// Takes every CQE that is in a CQ now, such as those of the last frames on a QP that was halted.
void VerbsLink::drain_cqs() {
  int most = 0;
  for (const Queues* queues : polled_) {
    most = std::max(most, queues->cq.capacity());
  }
  for (int polled = 0; polled < most && poll_cqs() != 0;) {
    polled += kPollBatch;
  }
}

[[gnu::noinline]] void VerbsLink::on_cqes(Queues& queues, const ibv_wc* cqes, int count) {
  if (count < 0) [[unlikely]] {
    queues.domain.fail("poll for completions", EIO);
  }
  for (const ibv_wc& cqe : std::span(cqes, static_cast<std::size_t>(count))) {
    const WrId id = WrId::unpack(cqe.wr_id);
    if (id.kind == WrId::Kind::kReceive) [[likely]] {
      on_receive(queues, cqe, id.value);
    } else {
      on_other_cqe(queues.domain, cqe, id);
    }
  }
}

[[gnu::noinline]] void VerbsLink::on_other_cqe(const Domain& domain, const ibv_wc& cqe, WrId id) {
  const auto peer = static_cast<std::size_t>(id.peer);
  const std::uint32_t tag = domain.tag_of(cqe.qp_num);
  if (id.kind == WrId::Kind::kSend && cqe.status == IBV_WC_SUCCESS) {
    if (FrameQp& frames = known_[peer]->frames; frames.sending_tag == tag) {
      frames.tx_queue.on_completion(id.value);
    }
    return;
  }
  const std::lock_guard lock(mutex_);
  Connection& with = *connections_[peer];
  if (id.kind == WrId::Kind::kSend) {
    on_frames_failed(with, domain, cqe);
    return;
  }
  const std::optional<std::size_t> path = with.rma.find_serial(id.value);
  if (path && cqe.status == IBV_WC_SUCCESS) {
    or_fail(with, [&] { with.rma.on_completion(*path); });
  } else if (path) {
    update(with, [&] {
      const Error why(WPL_ERR_DEVICE, "a transfer on {} failed: {}", domain.port.name,
                      api().wc_status_str(cqe.status));
      with.on_rma_failure(*path, why, cqe.status == IBV_WC_RETRY_EXC_ERR);
    });
    async_tasks_.nudge();  // The control messages may not have fitted in the socket.
  }
  if (!ended_.empty()) {
    has_changes_ = true;
  }
}

// The CQEs of a QP that the frames have left say nothing new.
void VerbsLink::on_frames_failed(Connection& with, const Domain& domain,
                                 const ibv_wc& cqe) noexcept {
  if (with.frames.is_on(domain.tag_of(cqe.qp_num))) {
    update(with, [&] { with.lose_path(with.frames.path(), explain_failure(domain, cqe)); });
  }
}

// ---- Frames ------------------------------------------------------------------------------------

[[gnu::always_inline]] inline void VerbsLink::on_receive(Queues& queues, const ibv_wc& cqe,
                                                         std::uint32_t buffer) {
  std::uint32_t rank = 0;
  std::memcpy(&rank, queues.srq.data(buffer) + offsetof(SendHeader, rank), sizeof rank);
  Connection* from = rank < known_.size() ? known_[rank] : nullptr;
  if (from == nullptr || from->frames.receiving_tag != queues.domain.tag_of(cqe.qp_num) ||
      cqe.status != IBV_WC_SUCCESS || cqe.byte_len < sizeof(SendHeader)) [[unlikely]] {
    from = identify(queues.domain, cqe, rank);
    if (from == nullptr) {
      queues.srq.give_back(buffer);
      return;
    }
  }
  ++from->frames.received;
  const Connection::Received received{&queues.srq, buffer, cqe.byte_len};
  if (from->is_discarding || (from->backlog.empty() && try_deliver(*from, received))) [[likely]] {
    queues.srq.give_back(buffer);
    return;
  }
  from->backlog.push_back(received);
  if (from->backlog.size() == 1) {
    with_backlog_.push_back(from);
  }
}

// Finds the connection for the first CQE from a peer. For a failed or malformed one, returns null.
[[gnu::noinline]] Connection* VerbsLink::identify(const Domain& domain, const ibv_wc& cqe,
                                                  std::uint32_t rank) {
  const std::uint32_t tag = domain.tag_of(cqe.qp_num);
  const std::lock_guard lock(mutex_);
  const auto owner = std::find_if(used_.rbegin(), used_.rend(), [&](const Connection* each) {
    return each->frames.receives_on(tag);
  });
  if (owner == used_.rend()) {
    return nullptr;
  }
  Connection& from = **owner;
  if (cqe.status != IBV_WC_SUCCESS) {
    on_frames_failed(from, domain, cqe);
    return nullptr;
  }
  if (cqe.byte_len < sizeof(SendHeader) || rank != static_cast<std::uint32_t>(from.peer)) {
    refuse_malformed(from);
    return nullptr;
  }
  from.frames.receiving_tag = tag;
  return known_[rank] = &from;
}

void VerbsLink::refuse_malformed(Connection& from) noexcept {
  or_fail(from, [] { throw Error(WPL_ERR_PROTOCOL, "it sent a malformed frame header"); });
  from.is_discarding = true;
}

[[gnu::always_inline]] inline bool VerbsLink::try_deliver(Connection& from,
                                                          Connection::Received received) {
  const std::byte* const data = received.srq->data(received.buffer);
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
      waiting.front().srq->give_back(waiting.front().buffer);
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
      static_cast<void>(RmaQps::remove(*transfer));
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
      lock.unlock();
      for (Queues* queues : polled_) {
        queues->srq.grow_for(queues->frame_qps.load());
      }
      return;
    }
  }
}

void VerbsLink::take_changes(Connection& connection, std::unique_lock<std::mutex>& lock) {
  connection.announced = false;
  reopen(connection, lock);
  if (!connection.failure || connection.is_loss_pending) {
    return;
  }
  lock.unlock();
  drain_cqs();
  connection.is_loss_pending = true;
  if (connection.backlog.empty()) {
    report_loss(connection);
  }
}

// Lets frames be posted on the connection if they may be, after a move too.
void VerbsLink::reopen(Connection& connection, std::unique_lock<std::mutex>& lock) {
  known_[static_cast<std::size_t>(connection.peer)] = &connection;
  FrameQp& frames = connection.frames;
  frames.open_qp = nullptr;
  if (frames.must_settle() && !connection.is_closed()) {
    {
      const ScopedUnlock unlocked(lock);
      drain_cqs();
    }
    or_fail(connection, [&] { frames.settle(); });
    async_tasks_.nudge();  // The control message may not have fitted in the socket.
  }
  or_fail(connection, [&] {
    frames.try_open();
    is_resending_ |= frames.is_resending();
  });
}

// The async task may add to `used_` whenever reopen() gives up the lock.
void VerbsLink::reopen_all() {
  std::unique_lock lock(mutex_);
  is_resending_ = false;
  for (std::size_t next = 0; next != used_.size();) {
    reopen(*used_[next++], lock);
  }
}

}  // namespace wpl::verbs
