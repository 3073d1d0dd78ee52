#pragma once

#include "base/settings.hpp"
#include "transport/verbs/buffers.hpp"
#include "transport/verbs/completion_queue.hpp"
#include "transport/verbs/qp_connector.hpp"

namespace wpl::verbs {

/// What all the QPs of a link share.
struct Queues {
  Queues(const Domain& device, const Settings& settings, int peers, AsyncTaskRunner& async_tasks);

  [[nodiscard]] QueuePair::Shape frames_shape(std::uint32_t depth) const noexcept {
    return {cq.get(), srq.queue(), depth, inline_bytes};
  }
  [[nodiscard]] QueuePair::Shape rma_shape(std::uint32_t depth) const noexcept {
    return {cq.get(), nullptr, depth, 0};
  }

  const Domain& domain;
  SendBufferPool send_buffers;
  SharedReceiveQueue srq;
  CompletionQueue cq;
  std::uint32_t inline_bytes;  ///< The most inline data in a send, header included.
  QpConnector connector;       ///< The QPs that it holds must go before the CQ and the SRQ.
};

}  // namespace wpl::verbs
