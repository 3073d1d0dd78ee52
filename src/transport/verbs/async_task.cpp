// What a VerbsLink does on the progress thread.
#include <algorithm>

#include "transport/verbs/link.hpp"

namespace wpl::verbs {

Duration VerbsLink::run(bool events, std::vector<pollfd>& fds) {
  if (events) {
    domain_.dispatch_events();
  }
  const bool checking = take_silence_check();
  const Duration until_next_look = cache_watch_.run();
  const std::lock_guard lock(mutex_);
  if (!connection_manager_) {
    return kForever;
  }
  if (events || connection_manager_due_.passed()) {
    run_connection_manager();
    side_channels_.dispatch();
  }
  take_connected_qps();
  fds.insert(fds.end(), setup_fds_.begin(), setup_fds_.end());
  fds.push_back({domain_.events_fd(), POLLIN, 0});
  flush_side_channels(checking, fds);
  return std::min({connection_manager_due_.left(), check_due_.left(), until_next_look});
}

void VerbsLink::on_readable(std::uint32_t peer) {
  Connection& with = *connections_[peer];
  const bool was_ready = with.is_ready();
  read_side_channel(with);
  if (with.is_ready() != was_ready || !ended_.empty()) {
    announce(with);
  }
}

void VerbsLink::take_connected_qps() {
  while (std::optional<QpConnector::Job> job = queues_.connector.take_ended()) {
    Connection& with = *find_connection(job->peer);
    const bool was_ready = with.is_ready();
    or_fail(with, [&] { with.on_connected(std::move(*job)); });
    if (with.is_ready() != was_ready) {
      announce(with);
    }
  }
}

void VerbsLink::on_event(const Domain::Event& event) {
  const char* const text = api().event_type_str(event.type);
  if (event.type == IBV_EVENT_PORT_ERR || event.type == IBV_EVENT_PORT_ACTIVE) {
    // The connections outlive a short break, and otherwise fail by themselves.
    Log(settings_.log).warn("rank {}: {} reports \"{}\"", rank_, domain_.port.name, text);
    return;
  }
  // An error of the device, the CQ or the SRQ ends every connection.
  const bool fatal = event.type == IBV_EVENT_DEVICE_FATAL || event.queue == queues_.cq.get() ||
                     event.queue == queues_.srq.queue();
  if (!fatal && event.qp_number == 0) {
    return;
  }
  const Error why(WPL_ERR_DEVICE, "{} reports \"{}\"", domain_.port.name, text);
  const std::lock_guard lock(mutex_);
  if (fatal) {
    fatal_error_ = why;
  }
  for (Connection* each : used_) {
    or_fail(*each, [&] {
      if (fatal || each->qp_number() == event.qp_number) {
        throw Error(why);
      }
      if (each->rma.uses(event.qp_number)) {
        each->rma.reset_qp(&why);
        announce(*each);
      }
    });
  }
}

void VerbsLink::announce(Connection& connection) noexcept {
  if (!std::exchange(connection.announced, true)) {
    changed_.push_back(&connection);
  }
  has_changes_ = true;
  if (!std::exchange(bell_is_ringing_, true)) {
    change_bell_.ring();
  }
}

}  // namespace wpl::verbs
