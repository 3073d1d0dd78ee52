#include "transport/verbs/rma_qp.hpp"

#include <algorithm>
#include <array>
#include <utility>

namespace wpl::verbs {
namespace {

constexpr std::uint32_t kLongestChain = 32;

}  // namespace

void RmaQp::open(SideChannel& channel) {
  channel_ = &channel;
  qp_.emplace(queues_, queues_.rma_shape(depth_), channel, peer_, epoch_);
}

void RmaQp::close() noexcept {
  channel_ = nullptr;
  qp_.reset();
}

void RmaQp::enter_epoch(std::uint32_t epoch, const Error* why) {
  SideChannel* const channel = channel_;
  close();
  epoch_ = epoch;
  outstanding_ = 0;
  chains_.clear();
  const Error failure = why != nullptr ? *why : rma_was_reset();
  for (const TransferList* list : {&posted_, &waiting_}) {
    list->for_each([&](NicTransfer& transfer) {
      if (transfer.epoch < epoch_) {
        transfer.failure = failure;
        end(transfer);
      }
    });
  }
  if (channel != nullptr) {
    open(*channel);
  }
}

void RmaQp::on_control(const ControlMessage& message) {
  if (message.epoch < epoch_) {
    return;
  }
  if (message.epoch > INT32_MAX) {
    throw Error(WPL_ERR_PROTOCOL, "it sent an impossible epoch");
  }
  if (message.kind == kAddress && message.epoch > epoch_) {
    enter_epoch(message.epoch, nullptr);
  }
  qp_->on_control(message);
  post();
}

void RmaQp::on_connected(QpConnector::Job job) {
  qp_->on_connected(std::move(job), *channel_);
  post();
}

void RmaQp::start(NicTransfer& transfer) {
  transfer.rewind();
  if (transfer.epoch < epoch_) {
    transfer.failure = rma_was_reset();
    end(transfer);
    return;
  }
  move_to(&waiting_, transfer);
  post();
}

void RmaQp::end(NicTransfer& transfer) noexcept {
  transfer.outstanding = 0;
  move_to(&ended_, transfer);
}

bool RmaQp::remove(NicTransfer& transfer) noexcept {
  move_to(nullptr, transfer);
  return std::exchange(transfer.outstanding, 0) != 0;
}

// A chain takes at most a quarter of the queue, so the NIC has work while the next is being posted.
std::uint32_t RmaQp::longest_chain() const noexcept {
  return std::clamp(depth_ / 4, 1U, kLongestChain);
}

// A transfer of a later epoch waits for the peer's kAddress, which is on its way.
void RmaQp::post() {
  while (qp_ && qp_->is_ready() && outstanding_ + longest_chain() <= depth_ && !waiting_.empty() &&
         waiting_.front()->epoch == epoch_) {
    post_chain(*waiting_.front());
  }
}

// Only the last WR is signalled. One that fails has a CQE all the same, and that ends the epoch.
void RmaQp::post_chain(NicTransfer& transfer) {
  const QueuePair& qp = qp_->pair();
  std::array<ibv_sge, kLongestChain> sges;
  std::array<ibv_send_wr, kLongestChain> wrs;
  std::uint32_t count = 0;
  bool is_all_posted = false;
  for (const std::uint32_t most = longest_chain(); count < most && !is_all_posted; ++count) {
    const NicTransfer::Segment& segment = transfer.segments[transfer.next];
    const auto& memory = static_cast<const MemoryRegion&>(*segment.memory);
    const std::uint64_t done = transfer.posted_bytes;
    const auto bytes = std::min<std::uint64_t>(segment.bytes - done, qp.max_message_bytes());
    const bool is_last = &segment == &transfer.segments.back();  // See VerbsLink::start_transfer.
    sges[count] = {memory.iova_of(segment.local + done), static_cast<std::uint32_t>(bytes),
                   memory.lkey};
    ibv_send_wr& wr = wrs[count];  // Its other fields mean nothing here, and are slow to clear.
    wr.wr_id = WrId{WrId::Kind::kRma, peer_, epoch_}.pack();
    wr.next = &wr + 1;
    wr.sg_list = &sges[count];
    wr.num_sge = 1;
    wr.opcode = transfer.writes && !is_last ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ;
    wr.send_flags = 0;
    wr.imm_data = 0;
    wr.wr.rdma = {segment.remote + done, static_cast<std::uint32_t>(segment.key)};
    is_all_posted = transfer.note_posted(bytes);
  }
  wrs[count - 1].next = nullptr;
  wrs[count - 1].send_flags = IBV_SEND_SIGNALED;
  chains_.push_back(count);
  ibv_send_wr* bad_wr = nullptr;
  if (const int code = ibv_post_send(qp.get(), wrs.data(), &bad_wr); code != 0) {
    queues_.domain.fail("post an RDMA request", code);
  }
  outstanding_ += count;
  if (is_all_posted) {
    move_to(&posted_, transfer);
  }
}

void RmaQp::on_completion(std::uint32_t epoch, ibv_wc_status status) {
  if (epoch != epoch_ || !qp_) {
    return;
  }
  if (status != IBV_WC_SUCCESS) {
    const Error why(WPL_ERR_DEVICE, "a transfer on {} failed: {}", queues_.domain.port.name,
                    api().wc_status_str(status));
    reset_qp(&why);
    return;
  }
  NicTransfer& oldest = *(posted_.empty() ? waiting_ : posted_).front();
  outstanding_ -= chains_.front();
  oldest.outstanding -= chains_.front();
  chains_.pop_front();
  if (oldest.outstanding == 0 && oldest.list == &posted_) {
    end(oldest);
  }
  post();
}

}  // namespace wpl::verbs
