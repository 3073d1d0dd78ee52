#pragma once

#include "base/settings.hpp"
#include "transport/verbs/buffers.hpp"
#include "transport/verbs/qp_connector.hpp"

namespace wpl::verbs {

/// What all the QPs of a link share: the CQ, the SRQ and the send buffers, in sizes that the device
/// allows, and the connector.
class Queues {
 public:
  Queues(const Domain& device, const Settings& values, int peers, AsyncTaskRunner& async_tasks);

  [[nodiscard]] ibv_cq* cq() const noexcept { return cq_.get(); }
  [[nodiscard]] int capacity() const noexcept { return cq_->cqe; }

  /// Arms the CQ: the next CQE makes fd() readable, until take_notifications().
  void request_notification() const noexcept;
  [[nodiscard]] bool take_notifications() const noexcept;
  [[nodiscard]] int fd() const noexcept { return channel_->fd; }

  const Domain& domain;
  const Settings& settings;
  SendBufferPool send_buffers;
  SharedReceiveQueue srq;
  QueuePair::Shape frames_shape{};
  QueuePair::Shape rma_shape{};

 private:
  Owned<ibv_comp_channel> channel_;
  Owned<ibv_cq> cq_;

 public:
  /// The connector comes last, since the QPs that it holds must go before the CQ and the SRQ.
  QpConnector connector;
};

}  // namespace wpl::verbs
