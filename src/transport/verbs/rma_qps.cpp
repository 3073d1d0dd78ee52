#include "transport/verbs/rma_qps.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "transport/verbs/region_set.hpp"

namespace wpl::verbs {
namespace {

constexpr std::uint32_t kLongestChain = 32;

/// At 400 Gb/s this much takes 1.3 us, so a shorter stripe would save less than its doorbell and
/// its CQE cost. It is an estimate, which has not been measured on a NIC.
constexpr std::uint64_t kShortestStripeBytes = 64 * 1024;

/// A stripe is a whole number of the longest packets.
constexpr std::uint64_t kStripeStepBytes = 4096;

/// A list of WRs for one call of ibv_post_send. Only the last is signalled. One that fails has a
/// CQE all the same.
class WrChain {
 public:
  explicit WrChain(WrId id) noexcept : id_(id.pack()) {}

  void add(ibv_wr_opcode opcode, const ibv_sge& local, std::uint64_t remote,
           std::uint32_t rkey) noexcept {
    sges_[count_] = local;
    ibv_send_wr& wr = wrs_[count_];  // Its other fields mean nothing here, and are slow to clear.
    wr.wr_id = id_;
    wr.next = &wr + 1;
    wr.sg_list = &sges_[count_];
    wr.num_sge = 1;
    wr.opcode = opcode;
    wr.send_flags = 0;
    wr.imm_data = 0;
    wr.wr.rdma = {remote, rkey};
    ++count_;
  }

  [[nodiscard]] std::uint32_t size() const noexcept { return count_; }

  /// Returns 0 or an errno.
  [[nodiscard]] int post(ibv_qp* qp) noexcept {
    wrs_[count_ - 1].next = nullptr;
    wrs_[count_ - 1].send_flags = IBV_SEND_SIGNALED;
    ibv_send_wr* bad_wr = nullptr;
    return ibv_post_send(qp, wrs_.data(), &bad_wr);
  }

 private:
  const std::uint64_t id_;
  std::uint32_t count_ = 0;
  std::array<ibv_sge, kLongestChain> sges_;
  std::array<ibv_send_wr, kLongestChain> wrs_;
};

bool has_data_to_post(const NicTransfer& transfer) noexcept {
  return transfer.next != transfer.segments.size();
}

}  // namespace

// ---- The QPs -----------------------------------------------------------------------------------

void RmaQps::Stripe::clear() noexcept {
  qp.reset();
  wrs = 0;
  bytes = 0;
  chains.clear();
}

std::optional<std::size_t> RmaQps::find_tag(std::uint32_t tag) const noexcept {
  for (std::size_t path = 0; path < stripes_.size(); ++path) {
    if (stripes_[path].qp && stripes_[path].qp->has_tag(tag)) {
      return path;
    }
  }
  return std::nullopt;
}

std::optional<std::size_t> RmaQps::find_serial(std::uint32_t serial) const noexcept {
  for (std::size_t path = 0; path < stripes_.size(); ++path) {
    if (stripes_[path].qp && stripes_[path].serial == serial) {
      return path;
    }
  }
  return std::nullopt;
}

void RmaQps::drop_stale_qps() noexcept {
  for (std::size_t path = 0; path < stripes_.size(); ++path) {
    if (stripes_[path].qp && stripes_[path].version != table_.paths[path].version) {
      abandon_path(path);
    }
  }
}

// The QPs are made one after another, so a bond that deals out its cables in turn gives each its
// own.
void RmaQps::open_missing_qps() {
  for (std::size_t index = 0; index < stripes_.size(); ++index) {
    const Path& path = table_.paths[index];
    Stripe& stripe = stripes_[index];
    if (!stripe.qp && path.is_up()) {
      stripe.version = path.version;
      stripe.serial = ++last_serial_;
      stripe.qp.emplace(table_, path.queues->rma_shape(path.depths.rma), epoch_,
                        QpName{static_cast<std::uint32_t>(index), path.version});
      paths_with_qp_ |= 1U << index;
    }
  }
  is_agreed_ = table_.is_agreed();
  post();
}

// Even a write that was acknowledged may not have reached memory, so all of a transfer is repeated.
void RmaQps::abandon_path(std::size_t path) noexcept {
  const unsigned bit = 1U << path;
  for (const Chain& chain : stripes_[path].chains) {
    chain.transfer->outstanding -= chain.wrs;
  }
  stripes_[path].clear();
  paths_with_qp_ &= ~bit;
  for (TransferList* list : {&waiting_, &posted_}) {
    list->for_each([&](NicTransfer& transfer) {
      if ((transfer.striping.used & bit) == 0) {
        return;
      }
      transfer.next = 0;
      transfer.posted_bytes = 0;
      transfer.striping.used &= ~bit;
      transfer.striping.unflushed &= ~bit;
      list->remove(transfer);
      waiting_.push_front(transfer);  // Those of a later epoch must stay behind it.
      transfer.list = &waiting_;
    });
  }
}

void RmaQps::close() noexcept {
  for (Stripe& stripe : stripes_) {
    stripe.clear();
  }
  paths_with_qp_ = 0;
}

void RmaQps::enter_epoch(std::uint32_t epoch, const Error* why) {
  close();
  epoch_ = epoch;
  const Error failure = why != nullptr ? *why : rma_was_reset();
  for (const TransferList* list : {&posted_, &waiting_}) {
    list->for_each([&](NicTransfer& transfer) {
      if (transfer.epoch < epoch_) {
        transfer.failure = failure;
        end(transfer);
      }
    });
  }
  if (table_.channel != nullptr) {
    open_missing_qps();
  }
}

void RmaQps::on_control(const ControlMessage& message) {
  const QpName name = LinkedQp::name_in(message, table_);
  if (message.kind == kAddress && message.epoch > epoch_) {
    enter_epoch(message.epoch, nullptr);
  }
  if (message.epoch < epoch_ || name.version < table_.paths[name.path].version) {
    return;
  }
  if (!stripes_[name.path].qp) {
    throw Error(WPL_ERR_PROTOCOL, "it offered a queue pair on a path that is down");
  }
  stripes_[name.path].qp->on_control(message);
  post();
}

void RmaQps::on_connected(std::size_t path, std::unique_ptr<QueuePair> qp) {
  stripes_[path].qp->on_connected(std::move(qp));
  post();
}

// ---- Transfers ---------------------------------------------------------------------------------

void RmaQps::start(NicTransfer& transfer) {
  transfer.rewind();
  if (transfer.epoch < epoch_) {
    transfer.failure = rma_was_reset();
    end(transfer);
    return;
  }
  plan_stripes(transfer);
  move_to(&waiting_, transfer);
  post();
}

void RmaQps::plan_stripes(NicTransfer& transfer) const noexcept {
  PortSet ports = ~PortSet{0};
  unsigned without_rkey = 0;
  std::uint64_t bytes = 0;
  for (const NicTransfer::Segment& segment : transfer.segments) {
    ports &= static_cast<const RegionSet*>(segment.memory)->ports();
    bytes += segment.bytes;
    for (std::size_t path = 0; path < stripes_.size(); ++path) {
      without_rkey |= segment.rkeys[path] == RemoteKey::kNone ? 1U << path : 0;
    }
  }
  unsigned usable = 0;
  for (std::size_t path = 0; path < stripes_.size(); ++path) {
    usable |= (ports >> table_.paths[path].queues->domain.index & 1) << path;
  }
  usable &= ~without_rkey;
  const unsigned likely = paths_with_qp_ != 0 ? usable & paths_with_qp_ : usable;
  const auto count = static_cast<std::uint64_t>(std::popcount(likely));
  const std::uint64_t stripes = std::min(count, bytes / kShortestStripeBytes);
  const std::uint64_t share = stripes > 1 ? (bytes + stripes - 1) / stripes : bytes;
  transfer.striping = {(share + kStripeStepBytes - 1) / kStripeStepBytes * kStripeStepBytes, usable,
                       0, 0};
}

void RmaQps::end(NicTransfer& transfer) noexcept {
  transfer.outstanding = 0;
  move_to(&ended_, transfer);
}

bool RmaQps::remove(NicTransfer& transfer) noexcept {
  move_to(nullptr, transfer);
  return std::exchange(transfer.outstanding, 0) != 0;
}

// A chain takes at most a quarter of the queue, so the NIC has work while the next is being posted.
std::uint32_t RmaQps::longest_chain(std::size_t path) const noexcept {
  return std::clamp(table_.paths[path].depths.rma / 4, 1U, kLongestChain);
}

std::optional<std::size_t> RmaQps::choose_path(unsigned paths) const noexcept {
  std::optional<std::size_t> best;
  for (; paths != 0; paths &= paths - 1) {
    const auto path = static_cast<std::size_t>(std::countr_zero(paths));
    const Stripe& stripe = stripes_[path];
    if (stripe.qp->is_ready() &&
        stripe.wrs + longest_chain(path) <= table_.paths[path].depths.rma &&
        (!best || stripe.bytes < stripes_[*best].bytes)) {
      best = path;
    }
  }
  return best;
}

// A transfer of a later epoch waits for the peer's kAddress, which is on its way.
void RmaQps::post() {
  while (paths_with_qp_ != 0 && is_agreed_ && !waiting_.empty() &&
         waiting_.front()->epoch == epoch_) {
    NicTransfer& transfer = *waiting_.front();
    const unsigned paths = has_data_to_post(transfer) ? transfer.striping.usable & paths_with_qp_
                                                      : transfer.striping.unflushed;
    if (paths == 0) {
      transfer.failure =
          Error(WPL_ERR_UNSUPPORTED,
                "the two buffers are not registered at the ends of a path that is up");
      end(transfer);
    } else if (const std::optional<std::size_t> path = choose_path(paths)) {
      post_chain(transfer, *path);
    } else {
      return;
    }
  }
}

void RmaQps::post_chain(NicTransfer& transfer, std::size_t path) {
  Stripe& stripe = stripes_[path];
  const QueuePair& qp = stripe.qp->pair();
  const Queues& queues = *table_.paths[path].queues;
  NicTransfer::Striping& striping = transfer.striping;
  const std::uint32_t most = longest_chain(path);
  WrChain chain({WrId::Kind::kRma, table_.peer, stripe.serial});
  std::uint64_t chain_bytes = 0;
  while (has_data_to_post(transfer) && chain.size() < most && chain_bytes < striping.stripe_bytes) {
    const NicTransfer::Segment& segment = transfer.segments[transfer.next];
    const MemoryRegion& memory =
        static_cast<const RegionSet*>(segment.memory)->on(queues.domain.index);
    const std::uint64_t done = transfer.posted_bytes;
    const std::uint64_t bytes = std::min({segment.bytes - done, striping.stripe_bytes - chain_bytes,
                                          std::uint64_t{qp.max_message_bytes()}});
    chain.add(
        transfer.writes ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ,
        {memory.iova_of(segment.local + done), static_cast<std::uint32_t>(bytes), memory.lkey},
        segment.remote + done, segment.rkeys[path]);
    chain_bytes += bytes;
    static_cast<void>(transfer.note_posted(bytes));
  }
  striping.used |= 1U << path;
  striping.unflushed |= transfer.writes ? 1U << path : 0;
  // A write's CQE says only that the peer's NIC has the data. So each QP reads a byte back behind
  // its writes, which is answered once their data is in memory.
  if (transfer.writes && !has_data_to_post(transfer) && chain.size() < most) {
    const NicTransfer::Segment& last = transfer.segments.back();
    const SendBufferPool& pool = queues.send_buffers;
    chain.add(IBV_WR_RDMA_READ,
              {pool.scratch_memory().iova_of(pool.scratch()), 1, pool.scratch_memory().lkey},
              last.remote + last.bytes - 1, last.rkeys[path]);
    ++transfer.outstanding;
    striping.unflushed &= ~(1U << path);
  }
  stripe.chains.push_back({&transfer, chain.size(), chain_bytes});
  stripe.wrs += chain.size();
  stripe.bytes += chain_bytes;
  if (const int code = chain.post(qp.get()); code != 0) {
    queues.domain.fail("post an RDMA request", code);
  }
  if (!has_data_to_post(transfer) && striping.unflushed == 0) {
    move_to(&posted_, transfer);
  }
}

void RmaQps::on_completion(std::size_t path) {
  Stripe& stripe = stripes_[path];
  const Chain chain = stripe.chains.front();
  stripe.chains.pop_front();
  stripe.wrs -= chain.wrs;
  stripe.bytes -= chain.bytes;
  chain.transfer->outstanding -= chain.wrs;
  if (chain.transfer->outstanding == 0 && chain.transfer->list == &posted_) {
    end(*chain.transfer);
  }
  post();
}

}  // namespace wpl::verbs
