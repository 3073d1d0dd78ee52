#pragma once

#include <cstdint>
#include <deque>
#include <optional>

#include "transport/nic_mover.hpp"
#include "transport/side_channel.hpp"
#include "transport/verbs/linked_qp.hpp"

namespace wpl::verbs {

/// The QP for RDMA reads and writes with one peer. Frames have another, so they never wait behind a
/// transfer.
///
/// RmaDriver explains epochs. Either end may reset: it destroys its QP, makes a new one and sends
/// kAddress with the next epoch. The peer, on seeing a later epoch, does likewise. Each posts only
/// after the other's kReady.
///
/// A transfer is posted in chains of WRs. Each chain costs one doorbell and one CQE.
///
/// Members that are not noexcept throw Error, after which the QP must be closed.
class RmaQp {
 public:
  /// Transfers that end are moved to `ended`.
  RmaQp(Queues& queues, int peer, std::uint32_t depth, TransferList& ended)
      : queues_(queues), peer_(peer), depth_(depth), ended_(ended) {}

  [[nodiscard]] std::uint32_t epoch() const noexcept { return epoch_; }
  [[nodiscard]] bool uses(std::uint32_t qp_number) const noexcept {
    return qp_ && qp_->number() == qp_number;
  }

  void open(SideChannel& channel);
  void on_control(const ControlMessage& message);
  void on_connected(QpConnector::Job job);

  /// Destroys the QP for good. Its transfers never complete, and wait to be removed.
  void close() noexcept;

  void start(NicTransfer& transfer);
  void on_completion(std::uint32_t epoch, ibv_wc_status status);

  /// Forgets a transfer, wherever it is. True if only a reset can stop its WRs.
  [[nodiscard]] static bool remove(NicTransfer& transfer) noexcept;

  /// Starts the next epoch. This epoch's transfers fail with `why`, or else with rma_was_reset().
  void reset_qp(const Error* why = nullptr) { enter_epoch(epoch_ + 1, why); }

 private:
  void enter_epoch(std::uint32_t epoch, const Error* why);
  void end(NicTransfer& transfer) noexcept;
  void post();
  [[nodiscard]] std::uint32_t longest_chain() const noexcept;
  void post_chain(NicTransfer& transfer);

  Queues& queues_;
  const int peer_;
  const std::uint32_t depth_;
  TransferList& ended_;
  SideChannel* channel_ = nullptr;
  std::uint32_t epoch_ = 1;
  std::optional<LinkedQp> qp_;
  std::uint32_t outstanding_ = 0;
  std::deque<std::uint32_t> chains_;  ///< How many WRs each chain in flight has, oldest first.
  TransferList waiting_;              ///< These have segments left to post,
  TransferList posted_;               ///< and these, which are older, have none.
};

}  // namespace wpl::verbs
