#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "transport/verbs/linked_qp.hpp"
#include "transport/verbs/tx_queue.hpp"

namespace wpl::verbs {

/// The QP that carries the frames to and from one peer. When its path goes down, the frames move to
/// a new QP on another path, and none is lost or repeated:
///
/// 1. move_on() halts the QP, and opens that of a later generation. A generation's path is its
///    number modulo the number of paths. A peer that sees a later generation moves to it too.
/// 2. The comm's thread drains the CQ, so that its count of the sends that have arrived is final.
///    settle() then tells the peer that count with kResume, and takes back our own sends that have
///    not completed.
/// 3. With the peer's count, try_open() drops those that did arrive, and sends the rest again ahead
///    of any new frame.
///
/// The caller holds the link's mutex, except for the data members. Members that are not noexcept
/// throw Error, after which the connection must be closed.
class FrameQp {
 public:
  explicit FrameQp(const PathTable& table) noexcept
      : tx_queue(table.peer, table.paths.size() > 1), table_(table) {}

  /// Opens the first QP, or moves the frames if the path of their QP is down.
  void follow_paths();
  void on_control(const ControlMessage& message);
  void on_connected(std::unique_ptr<QueuePair> qp);

  /// Stops all traffic. The QP is only halted, since destroying it could lose the CQEs that return
  /// its buffers to the SRQ.
  void halt() noexcept;

  /// Whether the comm's thread has had reason to call settle() or try_open() since the last call.
  [[nodiscard]] bool take_news() noexcept { return std::exchange(has_news_, false); }

  [[nodiscard]] std::size_t path() const noexcept { return generation_ % table_.paths.size(); }
  [[nodiscard]] bool is_ready() const noexcept { return qp_ && qp_->is_ready(); }
  [[nodiscard]] bool is_on(std::uint32_t tag) const noexcept { return qp_ && qp_->has_tag(tag); }
  /// Whether CQEs with this tag may hold the peer's frames.
  [[nodiscard]] bool receives_on(std::uint32_t tag) const noexcept;

  // Only the comm's thread calls the rest.
  [[nodiscard]] bool must_settle() const noexcept { return settled_generation_ != generation_; }
  void settle();

  /// Sets `open_qp` if new frames may be posted, and returns whether they may.
  bool try_open();

  /// Whether sends wait only for room in the new QP, so that try_open() must be called again.
  [[nodiscard]] bool is_resending() const noexcept {
    return sending_tag != 0 && !unconfirmed_.empty();
  }
  /// Whether the peer's NIC has acknowledged every send.
  [[nodiscard]] bool is_drained() const noexcept {
    return tx_queue.is_drained() && unconfirmed_.empty();
  }
  /// Discards what was not sent.
  void drop() noexcept;

  // Only the comm's thread uses these, and it needs no lock.
  ibv_qp* open_qp = nullptr;        ///< It is set while new frames may be posted.
  std::uint32_t sending_tag = 0;    ///< The tag of the QP that `tx_queue` is bound to, or 0.
  std::uint32_t receiving_tag = 0;  ///< The tag in the peer's CQEs, once a frame has been checked.
  std::uint32_t received = 0;       ///< How many sends have arrived. The count wraps.
  TxQueue tx_queue;

 private:
  void move_on(std::uint32_t generation);
  [[nodiscard]] bool try_bind();
  void resend();

  const PathTable& table_;
  std::uint32_t generation_ = 0;
  std::uint32_t settled_generation_ = 0;
  Resume peers_resume_{0, 0};
  std::unique_ptr<LinkedQp> qp_;
  std::vector<std::unique_ptr<LinkedQp>> halted_;  ///< These may still have CQEs.
  TxQueue::Sends unconfirmed_;
  bool has_news_ = false;
};

}  // namespace wpl::verbs
