#pragma once

#include <cstdint>
#include <memory>

#include "transport/side_channel.hpp"
#include "transport/verbs/queues.hpp"

namespace wpl::verbs {

/// One QP of a connection, and its handshake over the side channel, which ControlKind describes.
/// Members that are not noexcept throw Error.
class LinkedQp {
 public:
  /// Makes the QP, and sends its address. `epoch` is 0 for the QP that carries frames.
  LinkedQp(Queues& queues, const QueuePair::Shape& shape, SideChannel& channel, int peer,
           std::uint32_t epoch);
  LinkedQp(const LinkedQp&) = delete;
  LinkedQp& operator=(const LinkedQp&) = delete;
  ~LinkedQp() { connector_.cancel(peer_, epoch_); }

  void on_control(const ControlMessage& message);

  /// Takes the QP back from the connector, and tells the peer that it may post.
  void on_connected(QpConnector::Job job, SideChannel& channel);

  /// Whether both ends are connected, so that WRs may be posted.
  [[nodiscard]] bool is_ready() const noexcept { return qp_ && peer_is_ready_; }

  /// It is 0 while the connector has the QP, which may destroy it and so free its number.
  [[nodiscard]] std::uint32_t number() const noexcept { return qp_ ? number_ : 0; }

  /// is_ready() must be true, since before that the connector may have the QP.
  [[nodiscard]] const QueuePair& pair() const noexcept { return *qp_; }

  /// Halts the QP for good, or drops it if it is still being connected.
  void halt() noexcept;

 private:
  QpConnector& connector_;
  const int peer_;
  const std::uint32_t epoch_;
  std::unique_ptr<QueuePair> qp_;
  const std::uint32_t number_;
  bool has_peers_address_ = false;
  bool peer_is_ready_ = false;
};

}  // namespace wpl::verbs
