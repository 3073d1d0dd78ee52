#include "gpu/peers/receive_offload.hpp"

namespace wpl {

// A receive that starts once its source is lost fails unless its message has come. So it waits for
// the eviction.
Route ReceiveOffload::route() const noexcept {
  if (state_ == State::kOnGpu) {
    return gate_.admits() ? Route::kGate : Route::kLater;
  }
  return is_offloaded() && comm_.peer(peer_).loss ? Route::kLater : Route::kProxy;
}

// A probe must see the messages that have come. And once the caller's call has returned, it may
// block the driver, which eviction needs unless a kernel is waiting.
bool ReceiveOffload::try_take_back() {
  close();
  return route() == Route::kProxy && (!is_offloaded() || eviction_.has_looked());
}

void ReceiveOffload::close() {
  if (is_offloaded() && !std::exchange(has_told_sender_, true)) {
    comm_.outbox().send(peer_, kOffload, OffloadWord{OffloadStep::kTakeBack}.pack());
  }
  gate_.close();
  state_ = state_ == State::kOffered ? State::kEvicting : state_;
}

bool ReceiveOffload::has_unexpected() {
  return comm_.receiver().find(kUserSpace, peer_, WPL_ANY_TAG) != nullptr;
}

void ReceiveOffload::on_started() {
  must_look_ = true;
  invite_if_clear();
}

// Evicted messages spend no credit. Waiting until they have been received is what bounds them.
void ReceiveOffload::invite_if_clear() {
  if (state_ == State::kOnHost && !has_unexpected() && gate_.is_idle()) {
    comm_.outbox().send(peer_, kOffload, OffloadWord{OffloadStep::kInvite}.pack());
    state_ = State::kInvited;
  }
}

void ReceiveOffload::on_opened(std::uint64_t first_ticket) {
  if (state_ != State::kInvited) {
    throw Error(WPL_ERR_PROTOCOL, "messages to a FIFO that it was not invited to use");
  }
  state_ = State::kOffered;
  first_ticket_ = first_ticket;
  has_opened_ = has_told_sender_ = false;
  must_look_ = true;
  patience_.reset();
  eviction_.start(first_ticket);
}

bool ReceiveOffload::try_pass(std::uint64_t ticket, bool is_last) {
  if (!is_offloaded()) {
    throw Error(WPL_ERR_PROTOCOL, "the end of a FIFO's use that had not begun");
  }
  has_told_sender_ = true;
  close();
  if (!eviction_.try_pass(ticket)) {
    return false;
  }
  if (is_last) {
    finish();
  }
  return true;
}

bool ReceiveOffload::open_if_clear(std::uint64_t detours) {
  // A sender that is stopped in the middle of a rendezvous must not hold up the FIFO's messages.
  constexpr Duration kPatience = std::chrono::milliseconds(10);
  std::size_t posted = 0;
  std::size_t matched = 0;
  comm_.requests().for_each_in_flight([&](const Request& request) {
    if (request.verb() == Verb::kReceive && request.space == kUserSpace &&
        (request.peer == peer_ || request.peer == WPL_ANY_SOURCE)) {
      ++(request.stage() == Stage::kPosted ? posted : matched);
    }
  });
  must_look_ = matched != 0;  // A matched receive is posted again if its send is withdrawn.
  if (posted == 0) {
    return false;
  }
  patience_ = patience_.value_or(Deadline(kPatience));
  if (posted != proxy_.count_retryable(peer_) || has_unexpected() ||
      (matched != 0 && patience_->passed())) {
    close();
    return true;
  }
  if (matched != 0) {
    return false;
  }
  gate_.open_for_receives(detours, first_ticket_);
  state_ = State::kOnGpu;
  has_opened_ = true;
  proxy_.retry_posted(peer_);
  return true;
}

bool ReceiveOffload::poll(std::uint64_t detours) {
  if (!is_offloaded()) {
    return false;
  }
  const bool is_lost = comm_.peer(peer_).loss.has_value();
  if (is_lost || (state_ == State::kOnGpu && gate_.state() >= GateKeeper::State::kShutting)) {
    close();
  }
  if (state_ == State::kOffered) {
    return must_look_ && open_if_clear(detours);
  }
  if (state_ == State::kOnGpu) {
    const bool has_moved = gate_.poll();
    if (gate_.state() != GateKeeper::State::kClosed) {
      return has_moved;
    }
    state_ = State::kEvicting;
    if (!is_lost) {
      start_returned();
    }
    return true;
  }
  const bool is_over = has_failed_ || comm_.aborted();
  const bool has_moved = !is_over && eviction_.poll();
  if (is_lost && (is_over || eviction_.is_exhausted())) {
    finish();
    comm_.receiver().fail_hopeless();
    start_returned();
    return true;
  }
  return has_moved;
}

void ReceiveOffload::start_returned() {
  for (const Proxy::Taken& receive : gate_.take_returned()) {
    proxy_.start(receive);
  }
}

void ReceiveOffload::finish() {
  state_ = State::kOnHost;
  if (has_opened_) {
    invite_if_clear();
  }
}

void ReceiveOffload::give_up() noexcept {
  has_failed_ = true;
  gate_.give_up();
}

Duration ReceiveOffload::longest_sleep() const noexcept {
  if (gate_.is_copying() || (state_ == State::kEvicting && eviction_.is_copying())) {
    return Duration::zero();
  }
  const bool has_timer = state_ == State::kEvicting || (state_ == State::kOffered && must_look_);
  return has_timer ? std::chrono::milliseconds(1) : kForever;
}

}  // namespace wpl
