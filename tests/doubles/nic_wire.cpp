// The test NIC's thread. It gives each queue pair a step in turn, and plays both ends of the wire.
#include <algorithm>
#include <cstring>

#include "doubles/nic_dma.hpp"
#include "doubles/nic_state.hpp"

namespace suite::nic {
namespace {

/// An RDMA read or write moves this much at a time, so that it can be caught part-way.
constexpr std::uint64_t kStepBytes = 64 << 10;
/// mlx5 puts a payload of up to this size in the completion, and ibv_poll_cq copies it out.
constexpr std::uint64_t kScatterBytes = 64;
constexpr int kRetryForEver = 7;
/// A store to a doorbell wakes nobody.
constexpr std::chrono::microseconds kDoorbellPeriod{50};

// When a queue pair is next to be served, if not at a time of its own.
constexpr Clock::time_point kAtOnce = Clock::time_point::min();
constexpr Clock::time_point kAfterACall = Clock::time_point::max();

Clock::duration ack_timeout(int code) { return std::chrono::nanoseconds(4096LL << code); }

/// The codes run 10, 20, 30, 40, 60, 80, 120 us and so on, and 0 comes after 31.
Clock::duration rnr_delay(int code) {
  const int step = code == 0 ? 32 : code;
  return std::chrono::microseconds((step % 2 == 0 || step == 1 ? 10 : 15) << step / 2);
}

bool is_wired(const Device& device) { return device.link_up && !device.is_cut_off; }

/// The source GID in the path of `to` says which port that queue pair plays.
bool leads_to(const Nic& nic, const QueuePair& from, const QueuePair& to) {
  const Device& ours = device_of(from.context);
  const Device& theirs = device_of(to.context);
  if (!is_wired(ours) || !is_wired(theirs) || ours.facts.network != theirs.facts.network) {
    return false;
  }
  const ibv_ah_attr& path = from.attributes.ah_attr;
  if (path.is_global == 0) {
    return path.dlid == lid_of(theirs);
  }
  const std::uint8_t source_index = path.grh.sgid_index;
  const ibv_gid target = gid_at(nic, theirs, to.attributes.ah_attr.grh.sgid_index)->gid;
  const ibv_gid source = gid_at(nic, theirs, source_index)->gid;  // Only its subnet matters.
  const auto same = [](const ibv_gid& a, const ibv_gid& b) {
    return std::memcmp(a.raw, b.raw, sizeof a.raw) == 0;
  };
  if (same(source, target)) {
    return same(target, path.grh.dgid) && (!nic.features.infiniband || path.dlid == lid_of(theirs));
  }
  const int floating_lid = target.raw[4] << 8 | target.raw[5];
  return nic.features.routers && same(target, path.grh.dgid) && floating_lid != 0 &&
         path.dlid == floating_lid;
}

/// Two P_Keys match if they name one partition, and at least one of them is a full member's.
bool share_partition(const Nic& nic, const ibv_qp_attr& a, const ibv_qp_attr& b) {
  const unsigned first = nic.features.pkeys.at(a.pkey_index);
  const unsigned second = nic.features.pkeys.at(b.pkey_index);
  return (first & 0x7fff) != 0 && ((first ^ second) & 0x7fff) == 0 &&
         ((first | second) & 0x8000) != 0;
}

/// Null if a packet from `pair` would get no answer.
QueuePair* find_responder(Nic& nic, const QueuePair& pair) {
  const auto found = nic.queue_pairs.find(pair.attributes.dest_qp_num);
  if (found == nic.queue_pairs.end()) {
    return nullptr;
  }
  const ibv_qp_attr& ours = pair.attributes;
  const ibv_qp_attr& theirs = found->second.attributes;
  const bool answers = (theirs.qp_state == IBV_QPS_RTR || theirs.qp_state == IBV_QPS_RTS) &&
                       theirs.dest_qp_num == pair.qp_num && theirs.rq_psn == ours.sq_psn &&
                       leads_to(nic, pair, found->second) && leads_to(nic, found->second, pair) &&
                       share_partition(nic, ours, theirs);
  return answers ? &found->second : nullptr;
}

std::uint32_t odp_operation_of(ibv_wr_opcode opcode) {
  if (opcode == IBV_WR_SEND) {
    return IBV_ODP_SUPPORT_SEND;
  }
  return opcode == IBV_WR_RDMA_READ ? IBV_ODP_SUPPORT_READ : IBV_ODP_SUPPORT_WRITE;
}

/// One step of a request, which is its queue pair's oldest unless it overtakes. Members return when
/// the next step is due.
class Step {
 public:
  Step(Nic& nic, QueuePair& pair, Request& request, std::span<std::byte> packet)
      : nic_(nic), pair_(pair), request_(request), packet_(packet) {}

  Clock::time_point take() {
    if (Clock::now() < request_.due) {
      return request_.due;
    }
    if (request_.timeouts > pair_.attributes.retry_cnt) {
      return finish(IBV_WC_RETRY_EXC_ERR);
    }
    if (request_.bytes > nic_.features.max_message_bytes) {
      return finish(IBV_WC_LOC_LEN_ERR);
    }
    responder_ = find_responder(nic_, pair_);
    if (responder_ != nullptr && request_.opcode != IBV_WR_SEND && nic_.transfers_held) {
      return kAfterACall;
    }
    local_ = open(request_.local, pair_.pd, reading() || adding() ? IBV_ACCESS_LOCAL_WRITE : 0);
    if (!local_) {
      return finish(IBV_WC_LOC_PROT_ERR);
    }
    return responder_ != nullptr ? arrive() : await_timeout();
  }

  Clock::time_point finish(ibv_wc_status status) {
    complete_request(nic_, pair_, status);
    if (status != IBV_WC_SUCCESS) {
      enter_error_state(nic_, pair_);
    }
    return kAtOnce;
  }

 private:
  [[nodiscard]] bool reading() const { return request_.opcode == IBV_WR_RDMA_READ; }
  [[nodiscard]] bool adding() const { return request_.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD; }

  [[nodiscard]] unsigned remote_access() const {
    if (adding()) {
      return IBV_ACCESS_REMOTE_ATOMIC;
    }
    return reading() ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
  }

  [[nodiscard]] std::optional<Window> open(std::span<const ibv_sge> list, const ibv_pd* domain,
                                           unsigned access) const {
    const Use use{domain, access, odp_operation_of(request_.opcode)};
    return Window::open(nic_, list, use, request_.moved_bytes == 0);
  }

  /// A lost packet is sent again only after the timeout, even if the way is clear sooner.
  Clock::time_point await_timeout() {
    const int code = pair_.attributes.timeout;
    ++request_.timeouts;
    request_.due = code == 0 ? kAfterACall : Clock::now() + ack_timeout(code);
    return request_.due;
  }

  Clock::time_point arrive() {
    request_.timeouts = 0;
    if (!std::exchange(responder_->established, true) &&
        responder_->attributes.qp_state == IBV_QPS_RTR) {
      raise(nic_, *responder_, IBV_EVENT_COMM_EST);
    }
    if (responder_->attributes.path_mtu != pair_.attributes.path_mtu) {
      complain("a connection whose two ends differ in path MTU");
      return reject(IBV_WC_REM_INV_REQ_ERR, IBV_EVENT_QP_REQ_ERR);
    }
    return request_.opcode == IBV_WR_SEND ? deliver() : transfer();
  }

  /// A request that the responder refuses breaks both ends.
  Clock::time_point reject(ibv_wc_status status, ibv_event_type event) {
    raise(nic_, *responder_, event);
    enter_error_state(nic_, *responder_);
    return finish(status);
  }

  Clock::time_point fail_receive(ibv_wc_status theirs, ibv_wc_status ours) {
    complete_receive(nic_, *responder_, theirs, nullptr);
    enter_error_state(nic_, *responder_);
    return finish(ours);
  }

  Clock::time_point await_receive() {
    const int retries = pair_.attributes.rnr_retry;
    if (retries == kRetryForEver && request_.rnr_naks != 0) {
      return kAfterACall;
    }
    if (request_.rnr_naks++ == retries) {
      return finish(IBV_WC_RNR_RETRY_EXC_ERR);
    }
    request_.due = Clock::now() + rnr_delay(responder_->attributes.min_rnr_timer);
    return request_.due;
  }

  Clock::time_point deliver() {
    if (responder_->receives().waiting.empty()) {
      return await_receive();
    }
    // Only the part of the buffer that the message reaches is looked at.
    std::vector<ibv_sge> list = responder_->receives().waiting.front().list;
    std::uint64_t unplaced = request_.bytes;
    for (ibv_sge& part : list) {
      part.length = static_cast<std::uint32_t>(std::min<std::uint64_t>(part.length, unplaced));
      unplaced -= part.length;
    }
    if (unplaced != 0) {
      return fail_receive(IBV_WC_LOC_LEN_ERR, IBV_WC_REM_INV_REQ_ERR);
    }
    const ibv_srq* shared = responder_->srq;
    const Use use{shared != nullptr ? shared->pd : responder_->pd, IBV_ACCESS_LOCAL_WRITE,
                  shared != nullptr ? IBV_ODP_SUPPORT_SRQ_RECV : IBV_ODP_SUPPORT_RECV};
    const std::optional<Window> target = Window::open(nic_, list, use, true);
    if (!target) {
      return fail_receive(IBV_WC_LOC_PROT_ERR, IBV_WC_REM_OP_ERR);
    }
    check_scatter(*target);
    while (request_.moved_bytes != request_.bytes) {
      move_packet(*local_, *target);
    }
    complete_receive(nic_, *responder_, IBV_WC_SUCCESS, &request_);
    return finish(IBV_WC_SUCCESS);
  }

  Clock::time_point transfer() {
    if (nic_.next_transfer_status) {
      return finish(*std::exchange(nic_.next_transfer_status, std::nullopt));
    }
    request_.is_on_detour |= std::exchange(nic_.detours_next_transfer, false);
    if (request_.is_on_detour) {
      let_writes_overtake();
      return kAfterACall;
    }
    const unsigned access = remote_access();
    if ((responder_->attributes.qp_access_flags & access) == 0 ||
        ((reading() || adding()) && !may_read())) {
      return reject(IBV_WC_REM_INV_REQ_ERR, IBV_EVENT_QP_REQ_ERR);
    }
    const std::optional<Window> remote = open({&request_.remote, 1}, responder_->pd, access);
    if (!remote) {
      return reject(IBV_WC_REM_ACCESS_ERR, IBV_EVENT_QP_ACCESS_ERR);
    }
    if (adding()) {
      fetch_and_add(*remote);
    } else if (reading()) {
      if (pair_.signals_all) {
        check_scatter(*local_);
      }
      nic_.counts.read_bytes += move_packet(*remote, *local_);
    } else {
      nic_.counts.written_bytes += move_packet(*local_, *remote);
    }
    return request_.moved_bytes == request_.bytes ? finish(IBV_WC_SUCCESS) : kAtOnce;
  }

  void fetch_and_add(const Window& remote) {
    std::uint64_t word = 0;
    const auto bytes = std::as_writable_bytes(std::span(&word, 1));
    remote.read(0, bytes);
    local_->write(0, bytes);
    word += request_.addend;
    remote.write(0, bytes);
    request_.moved_bytes = request_.bytes;
  }

  void let_writes_overtake() {
    for (Request& each : pair_.requests) {
      if (each.opcode != IBV_WR_RDMA_WRITE) {
        return;
      }
      if (&each != &request_) {
        Step(nic_, pair_, each, packet_).place_early(*responder_);
      }
    }
  }

  /// A write with a bad key is left to fail in its turn.
  void place_early(const QueuePair& responder) {
    const std::optional<Window> from = open(request_.local, pair_.pd, 0);
    const std::optional<Window> to = open({&request_.remote, 1}, responder.pd, remote_access());
    while (from && to && request_.moved_bytes != request_.bytes) {
      nic_.counts.written_bytes += move_packet(*from, *to);
    }
  }

  /// The real NIC fails only once that many reads and atomics happen to be in flight.
  [[nodiscard]] bool may_read() const {
    const int most = pair_.attributes.max_rd_atomic;
    if (most == 0 || most > responder_->attributes.max_dest_rd_atomic) {
      complain("an RDMA read with a max_rd_atomic of zero, or above the peer's max_dest_rd_atomic");
      return false;
    }
    return true;
  }

  void check_scatter(const Window& target) const {
    if (request_.bytes <= kScatterBytes && target.starts_on_gpu(request_.bytes)) {
      complain("a small payload bound for GPU memory, on which mlx5's scatter to CQE crashes");
    }
  }

  std::uint64_t move_packet(const Window& from, const Window& to) {
    const std::uint64_t offset = request_.moved_bytes;
    const std::uint64_t bytes = std::min(kStepBytes, request_.bytes - offset);
    if ((request_.flags & IBV_SEND_INLINE) != 0) {
      to.write(offset, std::span(request_.inline_data).subspan(offset, bytes));
    } else {
      from.read(offset, packet_.first(bytes));
      to.write(offset, packet_.first(bytes));
    }
    request_.moved_bytes += bytes;
    if (request_.opcode != IBV_WR_SEND) {
      nic_.counts.transferred_bytes.at(device_of(pair_.context).index).at(pair_.cable) += bytes;
    }
    return bytes;
  }

  Nic& nic_;
  QueuePair& pair_;
  Request& request_;
  std::span<std::byte> packet_;
  QueuePair* responder_ = nullptr;
  std::optional<Window> local_;
};

/// The receives of a shared queue stay where they are.
void flush(Nic& nic, QueuePair& pair) {
  while (!pair.requests.empty()) {
    complete_request(nic, pair, IBV_WC_WR_FLUSH_ERR);
  }
  while (!pair.own_receives.waiting.empty()) {
    complete_receive(nic, pair, IBV_WC_WR_FLUSH_ERR, nullptr);
  }
}

Clock::time_point serve(Nic& nic, QueuePair& pair, std::span<std::byte> packet) {
  if (nic.failed) {
    return kAfterACall;
  }
  if (pair.attributes.qp_state == IBV_QPS_ERR) {
    flush(nic, pair);
  }
  if (pair.requests.empty()) {
    return kAfterACall;
  }
  Step step(nic, pair, pair.requests.front(), packet);
  try {
    return step.take();
  } catch (const std::exception& error) {
    complain(std::string("memory that it could not reach: ") + error.what());
    return step.finish(IBV_WC_GENERAL_ERR);
  }
}

}  // namespace

void run_wire(Nic& nic) {
  std::vector<std::byte> packet(kStepBytes);
  std::unique_lock lock(nic.mutex);
  while (!nic.stopping) {
    Clock::time_point next = kAfterACall;
    if (!nic.thread_domains.empty()) {
      nic.answer_doorbells(nic);
      next = Clock::now() + kDoorbellPeriod;
    }
    for (auto& [number, pair] : nic.queue_pairs) {
      next = std::min(next, serve(nic, pair, packet));
    }
    // The mutex is not fair, so a waiting caller is let in. The end of its call wakes this thread.
    if (next == kAfterACall || nic.callers != 0) {
      nic.changed.wait(lock);
    } else if (next != kAtOnce) {
      nic.changed.wait_until(lock, next);
    }
  }
}

}  // namespace suite::nic
