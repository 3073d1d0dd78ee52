// What a VerbsLink does on the progress thread.
#include <algorithm>

#include "transport/verbs/link.hpp"

namespace wpl::verbs {

Duration VerbsLink::run(bool events, std::vector<pollfd>& fds) {
  if (events) {
    for (const Queues* queues : polled_) {
      domains_[queues->domain.index].dispatch_events();
    }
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
  for (const Queues* queues : polled_) {
    fds.push_back({queues->domain.events_fd(), POLLIN, 0});
  }
  flush_side_channels(checking, fds);
  return std::min({connection_manager_due_.left(), check_due_.left(), until_next_look});
}

void VerbsLink::on_readable(std::uint32_t peer) {
  Connection& with = *connections_[peer];
  read_side_channel(with);
  announce_news(with);
}

void VerbsLink::take_connected_qps() {
  while (std::optional<QpConnector::Job> job = connector_.take_ended()) {
    Connection& with = *find_connection(job->id.peer);
    update(with, [&] { with.on_connected(std::move(*job)); });
  }
}

void VerbsLink::on_event(const Domain::Event& event) {
  const Domain& domain = event.domain;
  Queues& queues = *queues_[domain.index];
  const char* const text = api().event_type_str(event.type);
  const bool of_port = event.type == IBV_EVENT_PORT_ERR || event.type == IBV_EVENT_PORT_ACTIVE;
  // An error of the device, the CQ or the SRQ ends every path of the port.
  const bool fatal = event.type == IBV_EVENT_DEVICE_FATAL || event.queue == queues.cq.get() ||
                     event.queue == queues.srq.queue();
  if (!of_port && !fatal && event.qp_number == 0) {
    return;
  }
  const Error why(WPL_ERR_DEVICE, "{} reports \"{}\"", domain.port.name, text);
  if (of_port) {
    domains_.log.warn("rank {}: {}", rank_, why.what());
  }
  const std::uint32_t tag = domain.tag_of(event.qp_number);
  const std::lock_guard lock(mutex_);
  if (fatal) {
    queues.fatal_error = why;
  }
  for (Connection* each : used_) {
    update(*each, [&] {
      if (of_port || fatal) {
        each->follow_port(domain);
      } else if (each->frames.is_on(tag)) {
        each->lose_path(each->frames.path(), why);
      } else if (const std::optional<std::size_t> path = each->rma.find_tag(tag)) {
        each->on_rma_failure(*path, why, /*is_silent*/ false);
      }
    });
  }
}

void VerbsLink::announce_news(Connection& connection) noexcept {
  if (connection.frames.take_news() || !ended_.empty()) {
    announce(connection);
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
