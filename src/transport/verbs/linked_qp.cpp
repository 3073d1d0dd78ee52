#include "transport/verbs/linked_qp.hpp"

#include "base/bytes.hpp"

namespace wpl::verbs {

LinkedQp::LinkedQp(Queues& queues, const QueuePair::Shape& shape, SideChannel& channel, int peer,
                   std::uint32_t epoch)
    : connector_(queues.connector),
      peer_(peer),
      epoch_(epoch),
      qp_(std::make_unique<QueuePair>(queues.domain, shape)),
      number_(qp_->address().number) {
  channel.send({kAddress, epoch_, bytes_of(qp_->address())});
}

void LinkedQp::on_control(const ControlMessage& message) {
  if (message.epoch == epoch_ && message.kind == kAddress && !has_peers_address_) {
    const auto address = read_control_body<QpAddress>(message.body);
    has_peers_address_ = true;
    connector_.start({peer_, epoch_, std::move(qp_), address});
  } else if (message.epoch == epoch_ && message.kind == kReady && has_peers_address_ &&
             !peer_is_ready_) {
    peer_is_ready_ = true;
  } else {
    throw Error(WPL_ERR_PROTOCOL, "it sent its control messages out of order");
  }
}

void LinkedQp::on_connected(QpConnector::Job job, SideChannel& channel) {
  if (job.failure) {
    throw Error(*job.failure);
  }
  qp_ = std::move(job.qp);
  channel.send({kReady, epoch_, {}});
}

void LinkedQp::halt() noexcept {
  if (qp_) {
    qp_->halt();
  } else {
    connector_.cancel(peer_, epoch_);
  }
}

}  // namespace wpl::verbs
