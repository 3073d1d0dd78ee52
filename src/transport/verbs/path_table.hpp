#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "transport/side_channel.hpp"
#include "transport/verbs/qp_connector.hpp"
#include "transport/verbs/queues.hpp"

namespace wpl::verbs {

/// A way to a peer, from one of our ports to one of its. A bond has two between the same ports.
struct Path {
  [[nodiscard]] bool is_up() const noexcept { return version % 2 == 0; }

  Queues* queues;  ///< These are the link's queues on our port.
  CompletionQueue::Depths depths;
  std::uint32_t version = 0;
  std::uint32_t peers_version = 0;  ///< The latest that the peer has told us of.
};

/// The paths to one peer, and what the QPs on them share.
///
/// Each path has a version, which is even while the path is up. Either end may raise it, and tells
/// the other with kPathState. That end adopts a higher version, and answers with it once it has
/// stopped its own QPs on the path. So the ends come to agree, however their messages cross.
struct PathTable {
  [[nodiscard]] std::size_t count_up() const noexcept {
    return static_cast<std::size_t>(std::ranges::count_if(paths, &Path::is_up));
  }

  /// If true, nothing that was sent on a path that is down can still land at the peer.
  [[nodiscard]] bool is_agreed() const noexcept {
    return std::ranges::all_of(paths,
                               [](const Path& path) { return path.peers_version == path.version; });
  }

  /// How long a QP may look for its route. While another path could serve, that is less long.
  [[nodiscard]] Duration route_patience() const noexcept {
    return count_up() > 1 ? std::min(settings.start_timeout, settings.network_timeout)
                          : settings.start_timeout;
  }

  const int peer;
  const Settings& settings;
  QpConnector& connector;
  std::vector<Path> paths;
  SideChannel* channel =
      nullptr;  ///< It is set from when the QPs are opened until they are closed.
};

}  // namespace wpl::verbs
