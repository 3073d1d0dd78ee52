#include "transport/lender.hpp"

#include <thread>

#include "base/bytes.hpp"
#include "base/error.hpp"
#include "sys/socket.hpp"

namespace wpl {
namespace {

using namespace std::chrono_literals;

/// A lender that is silent for longer has been stopped, and the borrower had better take a slower
/// path.
constexpr Duration kBorrowingTime = 1s;

/// A borrower that stops reading holds up the progress thread for no longer.
constexpr Duration kLendingTime = 100ms;

std::string socket_name(const Ticket& ticket) { return "warpline-lender-" + ticket.lender.hex(); }

}  // namespace

Lender::Loan::Loan(Lender& lender, std::vector<Fd> descriptors) : lender_(lender) {
  std::call_once(lender.listening_, [&] { lender.listen(); });
  const std::lock_guard lock(lender.mutex_);
  if (lender.latest_.number == INT32_MAX) {
    throw Error(WPL_ERR_RESOURCE, "this context has shared memory {} times", INT32_MAX);
  }
  ++lender.latest_.number;
  ticket_ = lender.latest_;
  lender.loans_.emplace(ticket_.number, std::move(descriptors));
}

Lender::Loan::~Loan() {
  const std::lock_guard lock(lender_.mutex_);
  lender_.loans_.erase(ticket_.number);
}

void Lender::listen() {
  latest_ = {Secret::random(), Secret::random(), 0, 0};
  Fd listener = try_listen_local(socket_name(latest_));
  if (!listener) {
    throw Error(WPL_ERR_SYSTEM, "cannot listen for peers that want to map our memory");
  }
  lobby_.emplace(std::move(listener), latest_.password, 0);
  chores_.add(*this);
}

Duration Lender::run(bool events, std::vector<pollfd>& fds) {
  try {
    while (events) {
      const std::optional<Lobby::Guest> guest = lobby_->admit(Deadline(Duration::zero()));
      if (!guest) {
        break;
      }
      serve(*guest);
    }
  } catch (const Error&) {
    std::this_thread::sleep_for(1ms);  // Out of descriptors, and the listener stays readable.
  }
  return lobby_->watch(fds);
}

// The answer is the count, and then a byte with each descriptor.
void Lender::serve(const Lobby::Guest& guest) {
  const std::lock_guard lock(mutex_);
  const auto loan = loans_.find(guest.greeting.rank);
  const auto count = static_cast<std::uint32_t>(loan != loans_.end() ? loan->second.size() : 0);
  const Deadline deadline(kLendingTime);
  Exchange outcome = write_all(guest.socket, bytes_of(count), deadline);
  for (std::uint32_t i = 0; i < count && outcome == Exchange::kDone; ++i) {
    outcome = write_all(guest.socket, bytes_of(std::byte{}), deadline, &loan->second[i]);
  }
}

std::vector<Fd> Lender::borrow(const Ticket& ticket) {
  const Deadline deadline(kBorrowingTime);
  const auto check = [&](Exchange outcome) {
    if (outcome == Exchange::kTimedOut) {
      throw Error(WPL_ERR_TIMEOUT, "its owner did not hand it over within {}", deadline.describe());
    }
    if (outcome != Exchange::kDone) {
      throw Error(WPL_ERR_PEER_LOST, "its owner has gone");
    }
  };
  const Fd socket = try_connect_local(socket_name(ticket), deadline);
  check(socket ? Exchange::kDone : Exchange::kClosed);
  check(
      write_all(socket, bytes_of(local_credentials(ticket.password, ticket.number, 0)), deadline));
  std::uint32_t count = 0;
  check(read_all(socket, writable_bytes_of(count), deadline));
  if (count == 0) {
    throw Error(WPL_ERR_INVALID, "its owner has freed it");
  }
  std::vector<Fd> descriptors;
  while (descriptors.size() < count) {
    std::byte unused{};
    check(read_all(socket, writable_bytes_of(unused), deadline, &descriptors.emplace_back()));
  }
  return descriptors;
}

}  // namespace wpl
