#include "transport/verbs/connection.hpp"

#include "base/error.hpp"

namespace wpl::verbs {

void Connection::open(Fd socket) {
  channel.emplace(peer, std::move(socket));
  frame_qp_.emplace(queues_, queues_.frames_shape(tx_queue.depth()), *channel, peer, 0);
  rma.open(*channel);
}

bool Connection::try_post(const SendHeader& header, std::span<const std::byte> payload) {
  const std::optional<int> code = tx_queue.try_post(qp(), header, payload);
  if (code && *code != 0) {
    queues_.domain.fail("post a send", *code);
  }
  return code.has_value();
}

void Connection::on_control(const ControlMessage& message) {
  if (message.epoch != 0) {
    rma.on_control(message);
  } else {
    frame_qp_->on_control(message);
  }
}

void Connection::on_connected(QpConnector::Job job) {
  if (job.epoch != 0) {
    rma.on_connected(std::move(job));
  } else {
    frame_qp_->on_connected(std::move(job), *channel);
  }
}

void Connection::close() noexcept {
  closed_ = true;
  rma.close();
  channel.reset();
  if (frame_qp_) {
    frame_qp_->halt();
  }
}

}  // namespace wpl::verbs
