#include "transport/verbs/rma_qp.hpp"

#include <algorithm>
#include <utility>

namespace wpl::verbs {

void RmaQp::open(SideChannel& channel) {
  channel_ = &channel;
  qp_.emplace(queues_, queues_.rma_shape, channel, peer_, epoch_);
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

// A transfer of a later epoch waits for the peer's kAddress, which is on its way.
void RmaQp::post() {
  while (qp_ && qp_->is_ready() && outstanding_ < queues_.rma_shape.depth && !waiting_.empty() &&
         waiting_.front()->epoch == epoch_) {
    post_next(*waiting_.front());
  }
}

void RmaQp::post_next(NicTransfer& transfer) {
  const NicTransfer::Segment& segment = transfer.segments[transfer.next];
  const auto& memory = static_cast<const MemoryRegion&>(*segment.memory);
  const std::uint64_t done = transfer.posted_bytes;
  const auto bytes = std::min<std::uint64_t>(segment.bytes - done, qp_->pair().max_message_bytes());
  ibv_sge sge{memory.iova_of(segment.local + done), static_cast<std::uint32_t>(bytes), memory.lkey};
  const bool is_last = &segment == &transfer.segments.back();  // See VerbsLink::start_transfer.
  ibv_send_wr wr{};
  wr.wr_id = WrId{WrId::Kind::kRma, peer_, epoch_}.pack();
  wr.sg_list = &sge;
  wr.num_sge = 1;
  wr.opcode = transfer.writes && !is_last ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ;
  wr.send_flags = IBV_SEND_SIGNALED;
  wr.wr.rdma = {segment.remote + done, static_cast<std::uint32_t>(segment.key)};
  ibv_send_wr* bad_wr = nullptr;
  if (const int code = ibv_post_send(qp_->pair().get(), &wr, &bad_wr); code != 0) {
    queues_.domain.fail("post an RDMA request", code);
  }
  ++outstanding_;
  if (transfer.note_posted(bytes)) {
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
  --outstanding_;
  if (--oldest.outstanding == 0 && oldest.list == &posted_) {
    end(oldest);
  }
  post();
}

}  // namespace wpl::verbs
