#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "transport/side_channel.hpp"
#include "transport/verbs/frame_qp.hpp"
#include "transport/verbs/rma_qps.hpp"

namespace wpl::verbs {

/// Everything that a link has for one peer: the paths to it, a QP for frames, others for RMA, and
/// the side channel that sets them up. Members that are not noexcept throw Error, after which it
/// must be closed.
class Connection {
  PathTable table_;  ///< It comes first, since the QPs use it for as long as they live.

 public:
  struct Received {
    SharedReceiveQueue* srq;
    std::uint32_t buffer;
    std::uint32_t bytes;
  };

  Connection(PathTable table, TransferList& ended)
      : table_(std::move(table)), peer(table_.peer), frames(table_), rma(table_, ended) {}

  const int peer;
  FrameQp frames;

  // Only the comm's thread uses these.
  bool is_discarding = false;  ///< Frames that still come are dropped.
  /// It has failed, and the loss is reported once the backlog is delivered.
  bool is_loss_pending = false;
  std::vector<std::byte> joined;  ///< The parts of a frame so far.
  /// Frames that the listener has put off, and all that came after them.
  std::deque<Received> backlog;

  // The link's mutex guards the rest.
  std::optional<SideChannel> channel;
  RmaQps rma;
  std::optional<Error> failure;
  bool has_left = false;   ///< The failure is that the peer is gone.
  bool announced = false;  ///< It is in the link's `changed_`.

  void open(Fd socket);
  void on_control(const ControlMessage& message);
  void on_connected(QpConnector::Job job);

  /// Takes a path down, so that its traffic moves to the others. Throws `why` if there is no other.
  void lose_path(std::size_t path, const Error& why);

  /// Handles the failure of a path's RMA QP. `is_silent` says that the peer did not answer.
  void on_rma_failure(std::size_t path, const Error& why, bool is_silent);

  /// Takes the paths of a port down or up, as its state now is. The last path stays up, and
  /// outlives a short break.
  void follow_port(const Domain& domain);

  [[nodiscard]] const Domain& domain_of(std::size_t path) const noexcept {
    return table_.paths[path].queues->domain;
  }

  /// Stops all traffic.
  void close() noexcept;
  /// Discards what was not sent, and whatever still arrives. Only the comm's thread calls it.
  void drop_frames() noexcept {
    is_discarding = true;
    frames.drop();
  }

  [[nodiscard]] bool is_closed() const noexcept { return closed_; }

 private:
  void on_path_state(PathState state);
  void check_port(std::size_t path);
  void take_down(std::size_t path, const Error& why);
  void set_version(std::size_t path, std::uint32_t version);
  void follow_paths();

  unsigned untold_paths_ = 0;  ///< It has a bit for each path whose version the peer must be told.
  bool closed_ = false;
};

}  // namespace wpl::verbs
