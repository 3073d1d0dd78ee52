#include "core/comm.hpp"

#include <sched.h>

#include <algorithm>
#include <future>

#include "core/exit.hpp"
#include "core/farewell.hpp"
#include "core/progress/queue.hpp"
#include "core/tag/matching_lock.hpp"
#include "core/wireup/connect.hpp"
#include "sys/thread.hpp"

namespace wpl {

// ---- Opening and closing -----------------------------------------------------------------------

Comm::Comm(std::shared_ptr<Context> context, Bootstrap& bootstrap, std::uint64_t flags,
           const Deadline& deadline)
    : ProgressEngine(*this, context, (flags & WPL_COMM_THREAD_SAFE) != 0, bootstrap.rank,
                     bootstrap.size),
      context_(std::move(context)),
      flags_(flags) {
  wire_up(*context_, bootstrap, deadline, state(), links_, protocols_);
  context_->add(*this);
  if (links_.network) {
    deliver_at_exit(*this);
  }
}

void Comm::close(std::string_view reason) {
  // The owner may come here as soon as it sees an abort, before the aborting thread has returned.
  while (aborts_under_way_.load() != 0) {
    ::sched_yield();
  }
  stop_offload(*this);
  forget_at_exit(*this);
  context_->remove(*this);
  for (const std::shared_ptr<Queue>& queue : queues_) {
    queue->detach(*this);
  }
  is_closing_ = true;
  log_counters();
  shut_down_in_good_order(destroyed_, reason);
  close_hooks();
  if (const std::optional<Error> failure = unread_failure()) {
    throw Error(*failure);
  }
}

void Comm::leave() {
  const Error why(WPL_ERR_ABORTED, "this rank has left the comm");
  stop_offload(*this);
  const Lock comm_lock(*this);
  shut_down_in_good_order(why, {});
}

void Comm::shut_down_in_good_order(const Error& why, std::string_view reason) {
  outbox().pump();
  const FarewellBuffer farewell = farewell_of_closing(reason);
  if (const auto trouble =
          shut_down(why, {farewell.data(), farewell.size()}, Link::Leaving::kInGoodOrder)) {
    state().log.warn("rank {}: {}", rank(), trouble->what());
    throw Error(*trouble);
  }
}

void Comm::abort(std::string_view reason) {
  assert(!holds_lock());
  const Error why(WPL_ERR_ABORTED, "the comm was aborted{}{}", reason.empty() ? "" : ": ", reason);
  // Both are made now, since nothing below may throw.
  const std::string troubled_farewell = farewell_of_abort(reason, true);
  const std::string calm_farewell = farewell_of_abort(reason, false);
  ++aborts_under_way_;
  biased_lock_.admit_non_owner();
  {
    const Lock comm_lock(*this, Role::kNonOwner);
    was_told_to_abort_ = true;
    shut_down(why, is_troubled() ? troubled_farewell : calm_farewell, Link::Leaving::kAtOnce);
    release_held_streams();
  }
  biased_lock_.dismiss_non_owner();
  --aborts_under_way_;
}

// The library's own requests, such as those that map workspaces, are no work of the application's.
bool Comm::is_troubled() noexcept {
  bool is_found = worst_loss().departure != WPL_DEPARTURE_ORDERLY;
  requests().for_each_in_flight([&](const Request& request) {
    is_found |= request.space == kUserSpace || request.verb() == Verb::kCollective;
  });
  hooks().for_each([&](const ProgressHook& hook) { is_found |= hook.is_troubled(); });
  return is_found;
}

void Comm::at_exit() noexcept {
  if (is_inherited()) {  // By _Fork(), which runs no fork handlers.
    return;
  }
  if (const std::optional<Error> failure = deliver_ended_sends()) {
    report_unchecked(rank(), *failure);
  }
}

// The comm lock is taken and never released, so that other threads wait there for the process to
// end. The library's threads should therefore let go of the comm first. But a signal handler may
// have called exit() inside any of the locks that this takes, so each step has a deadline.
std::optional<Error> Comm::deliver_ended_sends() noexcept try {
  constexpr Duration kLongestCall = std::chrono::seconds(1);
  const auto removed = std::make_shared<std::promise<void>>();
  const std::future<void> removal = removed->get_future();
  start_thread("warpline-exit", [this, removed] {
    context_->remove(*this);
    removed->set_value();
  }).detach();
  removal.wait_for(kLongestCall);
  if (!biased_lock_.try_lock_as_non_owner(Deadline(kLongestCall))) {
    return Error(WPL_ERR_TIMEOUT,
                 "the process exited inside a call of the library, so its last sends may be lost");
  }
  note_holder(true);
  std::optional<Error> trouble;
  if (!aborted_) {
    outbox().pump();
    links_.local->close(kFarewellAtExit, Link::Leaving::kInGoodOrder);
    if (links_.network) {
      trouble = links_.network->close(kFarewellAtExit, Link::Leaving::kInGoodOrder);
    }
  }
  return trouble ? trouble : unread_failure();
} catch (...) {
  return current_error();
}

void Comm::release_held_streams() noexcept {
  hooks().for_each([](ProgressHook& hook) { hook.release_held_streams(); });
}

void Comm::close_hooks() noexcept {
  if (std::exchange(has_closed_hooks_, true)) {
    return;
  }
  release_held_streams();
  const auto finish_copies = [this] {
    while (must_poll()) {
      const Lock comm_lock(*this);  // The NonBlockingAccelerator asks whether this thread holds it.
      progress(Reach::kMostlyLocal);
      tend(Clock::now(), false);
      ::sched_yield();
    }
  };
  finish_copies();
  hooks().for_each([](ProgressHook& hook) { hook.close(); });
  finish_copies();  // A hook that polls as it closes can make another start a copy.
}

std::optional<Error> Comm::unread_failure() {
  std::optional<Error> failure;
  hooks().for_each(
      [&](ProgressHook& hook) { failure = failure ? failure : hook.unread_failure(); });
  return failure;
}

Comm::~Comm() {
  is_closing_ = true;
  close_hooks();
  hooks().destroy();
}

std::vector<wpl_counter> Comm::counters() const {
  assert_locked();
  std::vector<wpl_counter> list;
  for (int other = 0; other < size(); ++other) {
    peer(other).counters.append_to(list, other, *peer(other).link);
  }
  return list;
}

void Comm::log_counters() const noexcept {
  if (state().settings.log < LogLevel::kInfo) {
    return;
  }
  try {
    for (const wpl_counter& each : counters()) {
      state().log.info("rank {} with rank {} by {}: {} sent ({}), {} received ({})", rank(),
                       each.peer, each.path, each.sends, format_bytes(each.sent_bytes),
                       each.receives, format_bytes(each.received_bytes));
    }
  } catch (const std::bad_alloc&) {
    // The comm must be closed all the same.
  }
}

// ---- Operations --------------------------------------------------------------------------------

void check_send_tag(std::uint64_t tag) {
  if (tag == WPL_ANY_TAG) {
    throw Error(WPL_ERR_INVALID, "the tag is WPL_ANY_TAG, which only a receive may use");
  }
}

void Comm::check_rank(int other, bool may_be_any) const {
  if (other < (may_be_any ? WPL_ANY_SOURCE : 0) || other >= size()) {
    throw Error(WPL_ERR_INVALID, "there is no rank {} in a comm of size {}", other, size());
  }
}

Request& Comm::start(Operation operation) {
  assert_locked();
  check_not_aborted();
  IncomingMessage* waiting = nullptr;
  if (!operation.is_send) {
    listen_to(operation.peer);
    waiting = receiver().find(operation.space, operation.peer, operation.tag);
    if (operation.buffer.device != kHost) {
      state().copier.prepare(operation.buffer.device);
    }
  }
  if (waiting == nullptr) {
    if (const std::optional<Error> loss = receiver().why_hopeless(operation.peer)) {
      if (!operation.is_send) {
        receiver().pass_tombstone(operation.space, operation.peer, operation.tag);
      }
      throw Error(*loss);
    }
  }
  Request& request =
      state().requests.create(operation.is_send, operation.space, operation.peer, operation.tag);
  request.simple = operation.buffer.plain() && operation.protocol == WPL_PROTOCOL_AUTO &&
                   operation.queue == nullptr && operation.cookie == nullptr;
  request.buffer = std::move(operation.buffer);
  state().requests.note_buffer(request);
  request.protocol = operation.protocol;
  request.result.cookie = operation.cookie;
  request.detached = operation.detached;
  try {
    if (operation.queue != nullptr) {
      join_queue(*operation.queue);
      operation.queue->expect();
      request.queue = operation.queue;
    }
    if (operation.is_send) {
      if (sender().start(request)) {
        progress_earlier_sends(operation.peer);
      }
      return request;
    }
  } catch (...) {
    if (request.queue != nullptr) {
      request.queue->stop_expecting();
    }
    state().requests.discard(request);
    throw;
  }
  or_abort([&] {
    receiver().post(request, waiting);
    // A probe of any source followed by a receive counts as a wildcard receive, for fairness.
    const std::optional<std::uint64_t> probed = std::exchange(tag_probed_from_any_, std::nullopt);
    const bool is_from_any = operation.peer == WPL_ANY_SOURCE;
    if (waiting != nullptr && (is_from_any || probed) && receiver().is_turn_due()) {
      progress(Reach::kEverywhere);
      receiver().give_turn(is_from_any ? operation.tag : *probed);
    }
    return waiting != nullptr && state().has_work && progress_pending();
  });
  return request;
}

// A caller that produces and sends one long message after another may not wait until the last. So
// each rendezvous send progresses the earlier ones, while their bytes are still in the cache.
void Comm::progress_earlier_sends(int dest) noexcept {
  constexpr int kMostTurns = 8;
  for (int turn = 0; turn < kMostTurns && progress(reach_for(dest)) && state().has_work; ++turn) {
  }
}

void Comm::join_queue(Queue& queue) {
  assert_locked();
  if (std::ranges::any_of(queues_, [&](auto& own) { return own.get() == &queue; })) {
    return;
  }
  std::erase_if(queues_, [](const std::shared_ptr<Queue>& old) { return old->is_closed(); });
  queues_.reserve(queues_.size() + 1);
  queue.attach(*this);
  queues_.push_back(queue.shared_from_this());
}

PathQuery Comm::query_path(const Outgoing& message, bool to_gpu) const {
  assert_locked();
  if (const std::optional<Error>& loss = aborted_ ? aborted_ : peer(message.peer).loss) {
    throw Error(*loss);
  }
  return query_message_path(state(), message, to_gpu);
}

const IncomingMessage* Comm::probe(int source, std::uint64_t tag) {
  assert_locked();
  check_not_aborted();
  listen_to(source);
  if (const IncomingMessage* found = receiver().find(kUserSpace, source, tag)) {
    // An RTS is not reported while news of its withdrawal may be on the way.
    const bool in_doubt = found->rts && peer(found->source).has_unheard_withdrawals(found->source);
    tag_probed_from_any_ = source == WPL_ANY_SOURCE ? std::optional(tag) : std::nullopt;
    if (source == WPL_ANY_SOURCE) {
      receiver().promise_turn(*found);
    }
    receiver().note_seen(found->source, kUserSpace, found->number);
    return in_doubt ? nullptr : found;
  }
  if (const std::optional<Error> loss = receiver().why_hopeless(source)) {
    throw Error(*loss);
  }
  return nullptr;
}

}  // namespace wpl
