#include "transport/switchboard.hpp"

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "sys/identity.hpp"

namespace wpl {

Error connection_ended(int peer, int code) {
  if (code == 0 || code == ECONNRESET || code == EPIPE) {
    return {WPL_ERR_PEER_LOST, "rank {} died, or exited without closing the comm", peer};
  }
  return {WPL_ERR_PEER_LOST, "the connection to rank {} failed: {}; see WARPLINE_NETWORK_TIMEOUT",
          peer, std::generic_category().message(code)};
}

Error connection_silent(int peer, Duration timeout) {
  return {WPL_ERR_PEER_LOST,
          "the network to rank {} has been silent for the WARPLINE_NETWORK_TIMEOUT of {}", peer,
          format_duration(timeout)};
}

Error last_frames_untaken(int peer, const Deadline& deadline) {
  return {WPL_ERR_TIMEOUT,
          "rank {} did not take our last messages within {}, and may have lost them; see "
          "WARPLINE_NETWORK_TIMEOUT",
          peer, deadline.describe()};
}

Error last_frames_lost(const Error& failure) {
  return {failure.status(), "our last messages may be lost: {}", failure.what()};
}

NetworkPort::NetworkPort(const Settings& settings, bool loopback_only) {
  const Endpoint loopback = Endpoint::loopback(0);
  listener = listen_tcp(0, loopback_only ? &loopback : nullptr);
  address.host = host_identity();
  address.password = Secret::random();
  address.port = port_of(listener);
  if (!loopback_only) {
    const std::vector<Endpoint> own = own_endpoints(settings.interfaces, address.port);
    address.count = static_cast<std::uint16_t>(std::min(own.size(), kMostEndpoints));
    std::copy_n(own.begin(), address.count, address.endpoints.begin());
  }
}

Switchboard::Switchboard(int rank, NetworkPort port, std::vector<NetworkAddress> addresses,
                         const std::vector<bool>& served, const Settings& settings,
                         Listener& listener)
    : rank_(rank),
      settings_(settings),
      addresses_(std::move(addresses)),
      own_endpoints_(port.address.count != 0 ? own_endpoints({}, 0) : std::vector<Endpoint>{}),
      wanted_(served),
      lobby_(std::move(port.listener), port.address.password, served.size()),
      listener_(listener) {}

std::vector<Endpoint> Switchboard::endpoints_of(int peer) const {
  const NetworkAddress& theirs = addresses_[static_cast<std::size_t>(peer)];
  if (theirs.host == addresses_[static_cast<std::size_t>(rank_)].host) {
    return {Endpoint::loopback(theirs.port)};
  }
  const auto listed =
      std::span(theirs.endpoints).first(std::min<std::size_t>(theirs.count, kMostEndpoints));
  std::vector<Endpoint> ordered = order_for_dialling(listed, own_endpoints_);
  // All its addresses are ours, so it is another user's process on this very machine.
  return ordered.empty() && !listed.empty() ? std::vector{Endpoint::loopback(theirs.port)}
                                            : ordered;
}

void Switchboard::call(int peer) {
  if (!wanted_[static_cast<std::size_t>(peer)] || calls_.contains(peer)) {
    return;
  }
  const Greeting greeting{.rank = rank_, .size = static_cast<int>(addresses_.size())};
  Dialler dialler(endpoints_of(peer), addresses_[static_cast<std::size_t>(peer)].password, greeting,
                  settings_.network_timeout);
  calls_.emplace(peer, Call{std::move(dialler), Deadline(settings_.start_timeout), Fd()});
}

void Switchboard::bar(int peer) noexcept {
  wanted_[static_cast<std::size_t>(peer)] = false;
  calls_.erase(peer);
}

bool Switchboard::try_welcome(int peer, Fd& socket) {
  if (!socket || !lobby_.try_welcome(socket)) {
    return false;
  }
  Fd connected = std::move(socket);
  tune_connection(connected, settings_.network_timeout);
  bar(peer);
  listener_.on_connected(peer, std::move(connected));
  return true;
}

// When two ranks call each other at once, the lower one's call wins. The other is held rather than
// refused, since the network may let calls through in one direction only.
void Switchboard::answer(Lobby::Guest guest) {
  const int peer = guest.greeting.rank;
  if (static_cast<std::size_t>(peer) >= wanted_.size() ||
      !wanted_[static_cast<std::size_t>(peer)]) {
    return;
  }
  if (const auto ours = calls_.find(peer); ours != calls_.end() && rank_ < peer) {
    ours->second.crossing = std::move(guest.socket);
  } else {
    static_cast<void>(try_welcome(peer, guest.socket));
  }
}

void Switchboard::advance(int peer, Call& call) {
  std::optional<Error> failure;
  Fd socket;
  try {
    socket = call.dialler.advance(call.deadline);
  } catch (const Error& error) {
    failure = Error(error.status(), "cannot call rank {}: {}", peer, error.what());
  }
  if (socket) {
    bar(peer);
    listener_.on_connected(peer, std::move(socket));
    return;
  }
  if ((!failure && !call.dialler.has_failed()) || try_welcome(peer, call.crossing)) {
    return;
  }
  if (!failure) {
    failure =
        Error(WPL_ERR_PEER_LOST, "rank {} {} ({})", peer,
              call.dialler.was_turned_away() ? "died or closed the comm, or a firewall refuses us"
                                             : "cannot be reached; see WARPLINE_INTERFACE",
              call.dialler.explain());
  }
  const bool has_left = call.dialler.was_turned_away();
  bar(peer);
  listener_.on_unreachable(peer, *failure, has_left);
}

Duration Switchboard::run(std::vector<pollfd>& watch) {
  Duration longest = kForever;
  try {
    while (std::optional<Lobby::Guest> guest = lobby_.admit(Deadline(Duration::zero()))) {
      answer(std::move(*guest));
    }
    longest = lobby_.watch(watch);
  } catch (const Error& error) {
    // Out of descriptors. The callers wait in the backlog until some are free.
    Log(settings_.log).warn("rank {}: {}", rank_, error.what());
    longest = std::chrono::seconds(1);
  }
  for (auto next = calls_.begin(); next != calls_.end();) {
    auto& [peer, call] = *next++;
    advance(peer, call);
  }
  for (const auto& [peer, call] : calls_) {
    longest = std::min(longest, call.dialler.watch(watch, call.deadline));
  }
  return longest;
}

}  // namespace wpl
