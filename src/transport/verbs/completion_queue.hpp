#pragma once

#include <atomic>
#include <cstdint>

#include "transport/verbs/domain.hpp"

namespace wpl::verbs {

/// A link's CQ, and each connection's share of it.
///
/// When a QP fails, every WR in it completes, and a CQ that overflows is lost. So the CQ has room
/// for all the WRs of every connection. A peer that is not in use has only the smallest share set
/// aside, and the CQ grows as peers come into use. If it cannot grow, later connections get less.
class CompletionQueue {
 public:
  /// The depths of a connection's two send queues.
  struct Depths {
    std::uint32_t frames;
    std::uint32_t rma;
  };

  /// `receives` is the most buffers that the SRQ will have. Throws Error.
  CompletionQueue(const Domain& domain, int peers, int receives);

  /// Gives a new connection its share, which it keeps for good. The caller holds the link's mutex.
  [[nodiscard]] Depths take_share() noexcept;
  [[nodiscard]] Depths largest_depths() const noexcept;

  [[nodiscard]] ibv_cq* get() const noexcept { return cq_.get(); }
  [[nodiscard]] int capacity() const noexcept { return capacity_.load(std::memory_order_relaxed); }

  /// Arms the CQ: the next CQE makes fd() readable, until take_notifications().
  void request_notification() const noexcept;
  [[nodiscard]] bool take_notifications() const noexcept;
  [[nodiscard]] int fd() const noexcept { return channel_->fd; }

 private:
  [[nodiscard]] Depths depths_within(int share) const noexcept;
  [[nodiscard]] int capacity_for(int full_shares) const noexcept;
  void grow() noexcept;

  const Domain& domain_;
  int unused_peers_;
  int promised_;  ///< The CQEs of the receives, of the connections, and of the smallest shares.
  bool can_grow_;
  std::atomic<int> capacity_{0};  ///< A copy of the CQ's size, which the poller may read.
  Owned<ibv_comp_channel> channel_;
  Owned<ibv_cq> cq_;
};

}  // namespace wpl::verbs
