#pragma once

#include <cstdint>
#include <memory>

#include "transport/verbs/path_table.hpp"

namespace wpl::verbs {

/// One QP of a connection, and its handshake over the side channel, which ControlKind describes.
/// Members that are not noexcept throw Error.
class LinkedQp {
 public:
  /// Makes the QP on the path that `name` has, and sends its address. `epoch` is 0 for the QP that
  /// carries frames.
  LinkedQp(const PathTable& table, const QueuePair::Shape& shape, std::uint32_t epoch, QpName name);
  LinkedQp(const LinkedQp&) = delete;
  LinkedQp& operator=(const LinkedQp&) = delete;
  ~LinkedQp() { table_.connector.cancel(id_); }

  /// Reads the name in a kAddress or a kReady, and checks that its path exists.
  [[nodiscard]] static QpName name_in(const ControlMessage& message, const PathTable& table);

  void on_control(const ControlMessage& message);

  /// Takes the connected QP back from the connector, and tells the peer that it may post.
  void on_connected(std::unique_ptr<QueuePair> qp);

  /// Whether both ends are connected, so that WRs may be posted.
  [[nodiscard]] bool is_ready() const noexcept { return qp_ && peer_is_ready_; }

  /// Whether this is the QP with that Domain::tag_of(). It is not while the connector has the QP,
  /// which may destroy it and so free its number.
  [[nodiscard]] bool has_tag(std::uint32_t tag) const noexcept { return qp_ && tag == tag_; }
  [[nodiscard]] std::uint32_t tag() const noexcept { return tag_; }

  /// is_ready() must be true, since before that the connector may have the QP.
  [[nodiscard]] const QueuePair& pair() const noexcept { return *qp_; }

  /// Halts the QP for good, or drops it if it is still being connected.
  void halt() noexcept;

 private:
  const PathTable& table_;
  const QpConnector::QpId id_;
  std::unique_ptr<QueuePair> qp_;
  std::uint32_t tag_ = 0;
  bool has_peers_address_ = false;
  bool peer_is_ready_ = false;
};

}  // namespace wpl::verbs
