#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "transport/side_channel.hpp"
#include "transport/verbs/rma_qp.hpp"
#include "transport/verbs/tx_queue.hpp"

namespace wpl::verbs {

/// Everything that a link has for one peer: a QP for frames, another for RMA, and the side channel
/// that sets them up. Members that are not noexcept throw Error, after which it must be closed.
class Connection {
 public:
  struct Received {
    std::uint32_t buffer;
    std::uint32_t bytes;
  };

  Connection(Queues& queues, int rank, TransferList& ended)
      : Connection(queues, rank, ended, queues.cq.take_share()) {}

  const int peer;

  // Only the comm's thread uses these.
  /// The frames' QP, from when the comm's thread sees is_ready() until it sees the end.
  ibv_qp* open_qp = nullptr;
  /// The QP number in this peer's CQEs, once a first frame has been checked.
  std::uint32_t verified_qp_number = 0;
  bool is_discarding = false;  ///< Frames that still come are dropped.
  /// It has failed, and the loss is reported once the backlog is delivered.
  bool is_loss_pending = false;
  TxQueue tx_queue;
  std::vector<std::byte> joined;  ///< The parts of a frame so far.
  /// Frames that the listener has put off, and all that came after them.
  std::deque<Received> backlog;

  // The link's mutex guards the rest.
  std::optional<SideChannel> channel;
  RmaQp rma;
  std::optional<Error> failure;
  bool has_left = false;   ///< The failure is that the peer is gone.
  bool announced = false;  ///< It is in the link's `changed_`.

  void open(Fd socket);
  void on_control(const ControlMessage& message);
  void on_connected(QpConnector::Job job);

  /// Sends a frame from buffers, or returns false if there is no room. The connection must be
  /// ready.
  bool try_post(const SendHeader& header, std::span<const std::byte> payload);

  /// Stops all traffic. The frames' QP is only halted, since destroying it could lose the CQEs that
  /// return its buffers to the SRQ.
  void close() noexcept;
  /// Discards what was not sent, and whatever still arrives. Only the comm's thread calls it.
  void drop_frames() noexcept {
    open_qp = nullptr;
    is_discarding = true;
    tx_queue.drop();
  }

  [[nodiscard]] bool is_ready() const noexcept { return frame_qp_ && frame_qp_->is_ready(); }
  [[nodiscard]] bool is_closed() const noexcept { return closed_; }
  [[nodiscard]] ibv_qp* qp() const noexcept {
    return is_ready() ? frame_qp_->pair().get() : nullptr;
  }
  [[nodiscard]] std::uint32_t qp_number() const noexcept {
    return frame_qp_ ? frame_qp_->number() : 0;
  }

 private:
  Connection(Queues& queues, int rank, TransferList& ended, CompletionQueue::Depths depths)
      : peer(rank),
        tx_queue(queues, rank, depths.frames),
        rma(queues, rank, depths.rma, ended),
        queues_(queues) {}

  Queues& queues_;
  std::optional<LinkedQp> frame_qp_;
  bool closed_ = false;
};

}  // namespace wpl::verbs
