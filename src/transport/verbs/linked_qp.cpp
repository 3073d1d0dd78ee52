#include "transport/verbs/linked_qp.hpp"

#include "base/bytes.hpp"

namespace wpl::verbs {

LinkedQp::LinkedQp(const PathTable& table, const QueuePair::Shape& shape, std::uint32_t epoch,
                   QpName name)
    : table_(table), id_{table.peer, epoch, name} {
  const Domain& domain = table.paths[name.path].queues->domain;
  qp_ = std::make_unique<QueuePair>(domain, shape);
  tag_ = domain.tag_of(qp_->address().number);
  const QpOffer offer{name, qp_->address()};
  table.channel->send({kAddress, epoch, bytes_of(offer)});
}

QpName LinkedQp::name_in(const ControlMessage& message, const PathTable& table) {
  const QpName name = message.kind == kAddress ? read_control_body<QpOffer>(message.body).name
                                               : read_control_body<QpName>(message.body);
  if (name.path >= table.paths.size() || name.version > INT32_MAX || message.epoch > INT32_MAX) {
    throw Error(WPL_ERR_PROTOCOL, "it named an impossible queue pair");
  }
  return name;
}

void LinkedQp::on_control(const ControlMessage& message) {
  const bool is_ours = message.epoch == id_.epoch && name_in(message, table_) == id_.name;
  if (is_ours && message.kind == kAddress && !has_peers_address_) {
    has_peers_address_ = true;
    table_.connector.start({id_, std::move(qp_), read_control_body<QpOffer>(message.body).address},
                           table_.route_patience());
  } else if (is_ours && message.kind == kReady && has_peers_address_ && !peer_is_ready_) {
    peer_is_ready_ = true;
  } else {
    throw Error(WPL_ERR_PROTOCOL, "it sent its control messages out of order");
  }
}

void LinkedQp::on_connected(std::unique_ptr<QueuePair> qp) {
  qp_ = std::move(qp);
  table_.channel->send({kReady, id_.epoch, bytes_of(id_.name)});
}

void LinkedQp::halt() noexcept {
  if (qp_) {
    qp_->halt();
  } else {
    table_.connector.cancel(id_);
  }
}

}  // namespace wpl::verbs
