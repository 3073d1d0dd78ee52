#pragma once

#include <deque>

#include "transport/nic.hpp"
#include "transport/verbs/domains.hpp"
#include "transport/verbs/queue_pair.hpp"

namespace wpl::verbs {

/// Trial connections on QPs and CQs of their own. A ping is an RDMA write of no bytes, which needs
/// no key, and no call by the other rank.
class VerbsProbe final : public PortProbe {
 public:
  VerbsProbe(Domains& domains, Settings settings, Duration patience);

  [[nodiscard]] Address add(std::size_t port) override;
  void connect(std::size_t index, const Address& peer, const Deadline& deadline) override;
  void ping(std::size_t index) override;

 private:
  struct Trial {
    explicit Trial(const Domain& on);

    const Domain& domain;
    Owned<ibv_cq> cq;
    QueuePair qp;
  };

  [[nodiscard]] ibv_wc_status await_cqe(const Trial& trial) const;

  Domains& domains_;
  Settings settings_;  ///< The link's settings, with the patience as their network timeout.
  std::deque<Trial> trials_;
};

}  // namespace wpl::verbs
