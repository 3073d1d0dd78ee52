#include "transport/verbs/connection.hpp"

#include "base/bytes.hpp"
#include "base/error.hpp"

namespace wpl::verbs {

void Connection::open(Fd socket) {
  table_.channel = &channel.emplace(peer, std::move(socket));
  follow_paths();
}

void Connection::on_control(const ControlMessage& message) {
  if (message.kind == kPathState) {
    on_path_state(read_control_body<PathState>(message.body));
  } else if (message.epoch != 0) {
    rma.on_control(message);
  } else {
    frames.on_control(message);
  }
}

void Connection::on_connected(QpConnector::Job job) {
  if (job.failure) {
    lose_path(job.id.name.path, *job.failure);
  } else if (job.id.epoch != 0) {
    rma.on_connected(job.id.name.path, std::move(job.qp));
  } else {
    frames.on_connected(std::move(job.qp));
  }
}

void Connection::close() noexcept {
  closed_ = true;
  rma.close();
  table_.channel = nullptr;
  channel.reset();
  frames.halt();
}

// ---- Paths -------------------------------------------------------------------------------------

void Connection::lose_path(std::size_t path, const Error& why) {
  take_down(path, why);
  follow_paths();
}

void Connection::on_rma_failure(std::size_t path, const Error& why, bool is_silent) {
  if (table_.count_up() > 1 && (is_silent || !domain_of(path).is_active())) {
    lose_path(path, why);
  } else {
    rma.reset(&why);
  }
}

void Connection::follow_port(const Domain& domain) {
  if (!channel) {
    return;  // The ports are looked at when it opens.
  }
  for (std::size_t index = 0; index < table_.paths.size(); ++index) {
    const Path& path = table_.paths[index];
    if (&path.queues->domain != &domain) {
      continue;
    }
    if (path.is_up()) {
      check_port(index);
    } else if (!path.queues->fatal_error && domain.is_active()) {
      set_version(index, path.version + 1);
    }
  }
  follow_paths();
}

void Connection::on_path_state(PathState state) {
  if (state.path >= table_.paths.size() || state.version > INT32_MAX) {
    throw Error(WPL_ERR_PROTOCOL, "it named an impossible path");
  }
  Path& path = table_.paths[state.path];
  path.peers_version = std::max(path.peers_version, state.version);
  if (state.version > path.version) {
    set_version(state.path, state.version);
    if (path.is_up()) {
      check_port(state.path);
    } else if (table_.count_up() == 0) {
      // Each end has given up the path that the other kept. Both then keep the first, whose QPs
      // will outlive a short break or else fail the connection.
      set_version(0, table_.paths.front().version + 1);
      check_port(0);
    } else {
      Log(table_.settings.log)
          .warn("rank {} has given up a path to us, which leaves {} of {}", peer, table_.count_up(),
                table_.paths.size());
    }
  }
  follow_paths();
}

/// Takes a path that is up down, if our port cannot serve it.
void Connection::check_port(std::size_t path) {
  const Queues* const queues = table_.paths[path].queues;
  if (queues->fatal_error) {
    take_down(path, *queues->fatal_error);
  } else if (table_.count_up() > 1 && !queues->domain.is_active()) {
    take_down(path, Error(WPL_ERR_PEER_LOST, "the port {} is down", queues->domain.port.name));
  }
}

void Connection::take_down(std::size_t path, const Error& why) {
  if (table_.count_up() == 1) {
    throw Error(why);
  }
  set_version(path, table_.paths[path].version + 1);
  Log(table_.settings.log)
      .warn("a path to rank {} is given up, which leaves {} of {}: {}", peer, table_.count_up(),
            table_.paths.size(), why.what());
}

void Connection::set_version(std::size_t path, std::uint32_t version) {
  table_.paths[path].version = version;
  untold_paths_ |= 1U << path;
}

// The peer hears of a version after the old RMA QP has gone, and before the new QPs' addresses.
void Connection::follow_paths() {
  // A path that outlived its port only because it was the last must go once another is up.
  for (std::size_t path = 0; path < table_.paths.size(); ++path) {
    if (table_.paths[path].is_up()) {
      check_port(path);
    }
  }
  rma.drop_stale_qps();
  for (std::uint32_t path = 0; path < table_.paths.size(); ++path) {
    if ((untold_paths_ >> path & 1) != 0) {
      const PathState state{path, table_.paths[path].version};
      channel->send({kPathState, 0, bytes_of(state)});
    }
  }
  untold_paths_ = 0;
  frames.follow_paths();
  rma.open_missing_qps();
}

}  // namespace wpl::verbs
