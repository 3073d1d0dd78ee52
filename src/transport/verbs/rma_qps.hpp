#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "transport/nic_mover.hpp"
#include "transport/verbs/linked_qp.hpp"

namespace wpl::verbs {

/// The QPs for RDMA reads and writes with one peer: one on each path that is up. Frames have
/// another, so they never wait behind a transfer.
///
/// RmaDriver explains epochs. Either end may reset: it destroys its QPs, makes new ones and sends
/// their kAddress with the next epoch. The peer, on seeing a later epoch, does likewise. Each posts
/// on a QP only after the other's kReady.
///
/// A transfer is posted in chains of WRs, each on the path that has the fewest bytes in flight. A
/// chain costs one doorbell and one CQE. If a path goes down, the transfers that have used it start
/// again on the others, which moves the same bytes to the same places.
///
/// Members that are not noexcept throw Error, after which the QPs must be closed.
class RmaQps {
 public:
  /// Transfers that end are moved to `ended`.
  RmaQps(const PathTable& table, TransferList& ended)
      : table_(table), ended_(ended), stripes_(table.paths.size()) {}

  [[nodiscard]] std::uint32_t epoch() const noexcept { return epoch_; }

  /// These find the path of a QP that is still in use, by its tag or by the serial in its WrIds.
  [[nodiscard]] std::optional<std::size_t> find_tag(std::uint32_t tag) const noexcept;
  [[nodiscard]] std::optional<std::size_t> find_serial(std::uint32_t serial) const noexcept;

  /// Destroys each QP whose path has a later version.
  void drop_stale_qps() noexcept;
  /// Gives each path that is up a QP, and posts what can be posted.
  void open_missing_qps();
  void on_control(const ControlMessage& message);
  void on_connected(std::size_t path, std::unique_ptr<QueuePair> qp);

  /// Destroys the QPs for good. Their transfers never complete, and wait to be removed.
  void close() noexcept;

  void start(NicTransfer& transfer);
  /// Ends the oldest chain on a path, which has succeeded.
  void on_completion(std::size_t path);

  /// Forgets a transfer, wherever it is. True if only a reset can stop its WRs.
  [[nodiscard]] static bool remove(NicTransfer& transfer) noexcept;

  /// Starts the next epoch. This epoch's transfers fail with `why`, or else with rma_was_reset().
  void reset(const Error* why = nullptr) { enter_epoch(epoch_ + 1, why); }

 private:
  struct Chain {
    NicTransfer* transfer;
    std::uint32_t wrs;
    std::uint64_t bytes;
  };
  /// A path's QP, and what is in flight on it.
  struct Stripe {
    void clear() noexcept;

    std::optional<LinkedQp> qp;
    std::uint32_t version = 0;
    std::uint32_t serial = 0;
    std::uint32_t wrs = 0;
    std::uint64_t bytes = 0;
    std::deque<Chain> chains;  ///< The oldest comes first.
  };

  void enter_epoch(std::uint32_t epoch, const Error* why);
  void abandon_path(std::size_t path) noexcept;
  void plan_stripes(NicTransfer& transfer) const noexcept;
  void end(NicTransfer& transfer) noexcept;
  void post();
  [[nodiscard]] std::optional<std::size_t> choose_path(unsigned paths) const noexcept;
  [[nodiscard]] std::uint32_t longest_chain(std::size_t path) const noexcept;
  void post_chain(NicTransfer& transfer, std::size_t path);

  const PathTable& table_;
  TransferList& ended_;
  std::uint32_t epoch_ = 1;
  std::uint32_t last_serial_ = 0;
  unsigned paths_with_qp_ = 0;
  bool is_agreed_ = true;  ///< It is PathTable::is_agreed() as of the last open_missing_qps().
  std::vector<Stripe> stripes_;
  TransferList waiting_;  ///< These have WRs left to post,
  TransferList posted_;   ///< and these have none.
};

}  // namespace wpl::verbs
