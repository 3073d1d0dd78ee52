#include "gpu/peers/receive_offload.hpp"

namespace wpl {

// A receive that starts once its source is lost fails unless its message has come. So it waits for
// the eviction.
Route ReceiveOffload::route() const noexcept {
  if (state_ == State::kOnGpu) {
    return gate_.admits() ? Route::kGate : Route::kLater;
  }
  const bool must_wait = is_offloaded() && (comm_.peer(peer_).loss || !eviction_.is_settled());
  return must_wait ? Route::kLater : Route::kProxy;
}

// A probe must see the messages that have come. And once the caller's call has returned, it may
// block the driver, and the sender's may be blocked too.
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

// Evicted messages spend no credit. Waiting until they have been received is what bounds them. A
// posted receive that began before the pair would end the offload at once.
void ReceiveOffload::invite_if_clear() {
  if (state_ == State::kOnHost && !has_unexpected() && gate_.is_idle() &&
      !proxy_.has_posted_before_pair(peer_)) {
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

void ReceiveOffload::on_closing_frame(OffloadWord word, std::span<const std::byte> payload) {
  if (!is_offloaded() || eviction_.has_sender_closed()) {
    throw Error(WPL_ERR_PROTOCOL, "a frame about a FIFO that is not in use");
  }
  has_told_sender_ = true;
  close();
  eviction_.take_frame(word, payload);
  if (eviction_.is_done()) {
    finish();
  }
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
  eviction_.on_gate_opened();
  proxy_.retry_posted(peer_);
  return true;
}

bool ReceiveOffload::poll(std::uint64_t detours) {
  if (!is_offloaded()) {
    return false;
  }
  if (comm_.peer(peer_).loss ||
      (state_ == State::kOnGpu && gate_.state() >= GateKeeper::State::kShutting)) {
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
    evict();
    return true;
  }
  return evict();
}

bool ReceiveOffload::evict() {
  const bool is_lost = comm_.peer(peer_).loss.has_value();
  bool has_moved = false;
  if (!has_failed_ && !comm_.aborted()) {
    has_moved = eviction_.poll();
  } else if (is_lost) {
    eviction_.give_up();
  }
  if (route() == Route::kProxy) {
    start_returned();
  }
  if (!eviction_.is_done()) {
    return has_moved;
  }
  finish();
  if (is_lost) {
    comm_.receiver().fail_hopeless();
    start_returned();
  }
  return true;
}

void ReceiveOffload::start_returned() {
  for (const Proxy::Taken& receive : gate_.take_returned()) {
    proxy_.start(receive);
  }
}

void ReceiveOffload::finish() {
  state_ = State::kOnHost;
  eviction_.reader().stop();
  if (has_opened_) {
    invite_if_clear();
  }
}

void ReceiveOffload::give_up() noexcept {
  has_failed_ = true;
  gate_.give_up();
}

Duration ReceiveOffload::longest_sleep() const noexcept {
  if (gate_.is_copying() || eviction_.reader().is_reading()) {
    return Duration::zero();
  }
  const bool has_timer = state_ == State::kEvicting || (state_ == State::kOffered && must_look_);
  return has_timer ? std::chrono::milliseconds(1) : kForever;
}

}  // namespace wpl
