#include "sys/lobby.hpp"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>

#include "base/error.hpp"
#include "sys/socket.hpp"

namespace wpl {

Lobby::Lobby(Fd listener, const Secret& secret, std::size_t peers)
    : listener_(std::move(listener)), secret_(secret), capacity_(peers + kStrangers) {
  listener_.withhold_from_children();
}

void Lobby::watch(std::vector<pollfd>& fds) const {
  for (const Guest& guest : waiting_) {
    fds.push_back({guest.socket.get(), POLLIN, 0});
  }
  fds.push_back({listener_.get(), POLLIN, 0});
}

std::optional<Lobby::Guest> Lobby::admit(const Deadline& deadline, std::span<pollfd> watched) {
  std::vector<pollfd> fds;
  do {
    fds.assign(watched.begin(), watched.end());
    watch(fds);
    poll_for(fds, deadline.left());
    std::copy_n(fds.begin(), watched.size(), watched.begin());
    if (std::optional<Guest> guest = read_greetings(std::span(fds).subspan(watched.size()))) {
      return guest;
    }
    if (fds.back().revents != 0) {
      accept_one();
    } else if (std::any_of(watched.begin(), watched.end(), [](auto& fd) { return fd.revents; })) {
      break;
    }
  } while (!deadline.passed());
  return std::nullopt;
}

void Lobby::accept_one() {
  Fd socket(::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!socket) {
    if (errno == EAGAIN || errno == EINTR || errno == ECONNABORTED) {
      return;
    }
    throw_errno("accept a peer's connection");
  }
  if (!is_trusted_user(socket)) {
    return;
  }
  socket.withhold_from_children();
  if (waiting_.size() >= capacity_) {
    waiting_.pop_front();
  }
  waiting_.push_back({std::move(socket), {}, 0});
}

std::optional<Lobby::Guest> Lobby::read_greetings(std::span<const pollfd> readiness) {
  const pollfd* ready = readiness.data();
  for (auto next = waiting_.begin(); next != waiting_.end(); ++ready) {
    const auto guest = next++;
    if (ready->revents == 0) {
      continue;
    }
    const auto rest = writable_bytes_of(guest->greeting).subspan(guest->received_bytes);
    const ssize_t got = ::recv(guest->socket.get(), rest.data(), rest.size(), 0);
    if (got < 0 && (errno == EAGAIN || errno == EINTR)) {
      continue;
    }
    if (got > 0 && static_cast<std::size_t>(got) < rest.size()) {
      guest->received_bytes += static_cast<std::size_t>(got);
      continue;
    }
    Guest leaving = std::move(*guest);
    waiting_.erase(guest);
    if (got > 0 && leaving.greeting.magic == Greeting::kMagic) {
      if (leaving.greeting.secret == secret_) {
        return leaving;
      }
      ++wrong_secrets_;
    }
  }
  return std::nullopt;
}

}  // namespace wpl
