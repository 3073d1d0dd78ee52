#include "sys/dialler.hpp"

#include <fmt/ranges.h>
#include <sys/socket.h>

#include <cerrno>
#include <system_error>

namespace wpl {
namespace {

/// Many round trips of any cluster's network, so the preferred address wins if it works at all.
constexpr Duration kHeadStart = std::chrono::milliseconds(100);

}  // namespace

Dialler::Dialler(std::vector<Endpoint> endpoints, const Greeting& greeting, Duration silence)
    : endpoints_(std::move(endpoints)), greeting_(greeting), silence_(silence) {}

void Dialler::start_next() {
  const Endpoint& to = endpoints_[started_++];
  Fd socket = start_connecting(to);
  if (!socket) {
    fail(to, errno);
    return;
  }
  socket.withhold_from_children();
  tune_connection(socket, silence_);
  attempts_.push_back({to, std::move(socket), false});
  next_start_ = Deadline(kHeadStart);
}

Dialler::Progress Dialler::fail(const Endpoint& to, int code) {
  const bool hung_up = code == 0 || code == ECONNRESET || code == EPIPE;
  hung_up_ |= hung_up;
  turned_away_ |= hung_up || code == ECONNREFUSED;
  failures_.push_back(fmt::format("{}: {}", to.text(),
                                  hung_up ? "it hung up" : std::generic_category().message(code)));
  return Progress::kFailed;
}

Dialler::Progress Dialler::advance(Attempt& attempt, const Deadline& deadline) {
  const int socket = attempt.socket.get();
  if (!attempt.greeted) {
    pollfd ready{socket, POLLOUT, 0};
    if (!poll_for({&ready, 1}, Duration::zero())) {
      return deadline.passed() ? fail(attempt.to, ETIMEDOUT) : Progress::kPending;
    }
    if (const int failure = take_socket_error(attempt.socket); failure != 0) {
      return fail(attempt.to, failure);
    }
    // A new socket's buffer takes these few bytes whole.
    if (::send(socket, &greeting_, sizeof greeting_, MSG_NOSIGNAL) != sizeof greeting_) {
      return fail(attempt.to, errno);
    }
    attempt.greeted = true;
  }
  std::byte answer{};
  const ssize_t got = ::recv(socket, &answer, 1, 0);
  if (got < 0) {
    return errno == EAGAIN || errno == EINTR ? Progress::kPending : fail(attempt.to, errno);
  }
  if (got == 0) {
    return fail(attempt.to, 0);
  }
  return answer == kWelcome ? Progress::kWelcomed : fail(attempt.to, EPROTO);
}

Fd Dialler::advance(const Deadline& deadline) {
  for (;;) {
    for (auto next = attempts_.begin(); next != attempts_.end();) {
      const Progress progress = advance(*next, deadline);
      if (progress == Progress::kWelcomed) {
        return std::move(next->socket);
      }
      next = progress == Progress::kFailed ? attempts_.erase(next) : std::next(next);
    }
    if (started_ == endpoints_.size() || !(attempts_.empty() || next_start_.passed())) {
      return {};
    }
    start_next();
  }
}

Duration Dialler::watch(std::vector<pollfd>& fds, const Deadline& deadline) const {
  Duration longest = started_ < endpoints_.size() ? next_start_.left() : kForever;
  for (const Attempt& attempt : attempts_) {
    fds.push_back(
        {attempt.socket.get(), static_cast<short>(attempt.greeted ? POLLIN : POLLOUT), 0});
    if (!attempt.greeted) {
      longest = std::min(longest, deadline.left());
    }
  }
  return longest;
}

std::string Dialler::explain() const {
  std::vector<std::string> outcomes = failures_;
  for (const Attempt& attempt : attempts_) {
    outcomes.push_back(attempt.to.text() + (attempt.greeted ? ": no answer" : ": no connection"));
  }
  return outcomes.empty() ? "it has no address that another machine could reach"
                          : fmt::format("{}", fmt::join(outcomes, "; "));
}

}  // namespace wpl
