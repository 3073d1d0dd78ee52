#pragma once

#include <memory>
#include <vector>

#include "sys/events.hpp"
#include "transport/link.hpp"

namespace wpl {

/// A comm's links, which wire_up() makes: shared memory for local peers, and one network.
struct Links {
  /// While a link is armed, a frame that arrives on it makes a descriptor readable.
  void set_armed(bool armed) const noexcept {
    local->set_armed(armed);
    if (network) {
      network->set_armed(armed);
    }
  }

  /// Appends the descriptors that a sleeping thread must poll.
  void append_fds(std::vector<pollfd>& fds) const {
    fds.push_back({events.fd(), POLLIN, 0});
    if (network) {
      fds.push_back({network->fd(), POLLIN, 0});
    }
  }

  Events events;
  std::unique_ptr<Link> local;
  std::unique_ptr<Link> network;  ///< Null if every peer is local. It may be a SplitLink.
  bool has_local_peer = false;
};

}  // namespace wpl
