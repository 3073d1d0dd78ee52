#pragma once

#include <deque>

#include "transport/nic.hpp"
#include "transport/verbs/queue_pair.hpp"

namespace wpl::verbs {

/// Trial connections on QPs and a CQ of their own. A ping is an RDMA write of no bytes, which needs
/// no key, and no call by the other rank.
class VerbsProbe final : public PortProbe {
 public:
  VerbsProbe(const Domain& domain, Settings settings, Duration patience);

  [[nodiscard]] Address add() override;
  void connect(std::size_t index, const Address& peer, const Deadline& deadline) override;
  void ping(std::size_t index) override;

 private:
  [[nodiscard]] ibv_wc_status await_cqe() const;

  const Domain& domain_;
  Settings settings_;  ///< The link's settings, with the patience as their network timeout.
  Owned<ibv_cq> cq_;
  std::deque<QueuePair> qps_;
};

}  // namespace wpl::verbs
