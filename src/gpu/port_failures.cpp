#include "gpu/port_failures.hpp"

#include <cstdio>

#include "core/rma/window.hpp"

namespace wpl {
namespace {

using on_gpu::Cause;
using on_gpu::Word;

constexpr Duration kReportDelay = std::chrono::seconds(1);

std::string name_of(on_gpu::Verb verb, int peer) {
  if (verb == on_gpu::Verb::kCollective) {
    return "collective";
  }
  constexpr std::array kNames{
      "operation with", "send to",   "receive from",         "put to",
      "get from",       "signal to", "wait for a word from", "channel with"};
  const auto index = static_cast<std::size_t>(verb);
  return fmt::format("{} {}", kNames[index < kNames.size() ? index : 0],
                     peer == WPL_ANY_SOURCE ? "any rank" : fmt::format("rank {}", peer));
}

bool try_set(Word& word, Word failure) {
  Word none = 0;
  return std::atomic_ref(word).compare_exchange_strong(none, failure);
}

}  // namespace

// A refusal has gone to its caller. But whoever is to release a held stream must hear of it too.
void PortFailures::note(const std::string& operation, const Error& why, bool is_refused) {
  if (is_refused && (comm_.flags() & WPL_COMM_HOLD_ON_FAILURE) == 0) {
    return;
  }
  const Word word = on_gpu::Failure{why.status(), 0, {}, Cause::kKnownToHost}.pack();
  if (!has_unread()) {
    const Known failure{Error(why, "{}: {}", operation, why.what()), is_refused};
    unread_ = try_set(control_.unread, word) ? failure : unread_;
    first_ = try_set(control_.failure, word) ? failure : first_;
  }
}

std::optional<Error> PortFailures::describe(Word word, const std::optional<Known>& known,
                                            bool skips_refused) const {
  if (word == 0) {
    return std::nullopt;
  }
  const auto failure = on_gpu::Failure::unpack(word);
  if (failure.cause == Cause::kKnownToHost) {
    return known && !(skips_refused && known->is_refused) ? std::optional(known->error)
                                                          : std::nullopt;
  }
  const Error why = explain(failure);
  return Error(failure.status, "{}: {}", name_of(failure.verb, failure.peer), why.what())
      .about(why.lost_peer());
}

std::optional<Error> PortFailures::read(bool clear, bool skips_refused) {
  const Word unread = std::atomic_ref(control_.unread).exchange(0);
  const std::atomic_ref word(control_.failure);
  const Word first = clear ? word.exchange(0) : word.load();
  is_reported_ = false;
  report_deadline_.reset();
  const std::optional<Error> failure = describe(unread, unread_, skips_refused);
  return failure ? failure : describe(first, first_, skips_refused);
}

void PortFailures::throw_unread() {
  if (const std::optional<Error> failure =
          describe(std::atomic_ref(control_.unread).load(), unread_)) {
    is_reported_ = true;
    throw Error(*failure, "an earlier failure on the GPU has not been read: {}", failure->what());
  }
}

// The operations that the application's own abort has ended are no news to it.
std::optional<Error> PortFailures::unread_at_closing() {
  const std::optional<Error> failure = describe(std::atomic_ref(control_.unread).load(), unread_);
  if (!failure || (failure->status() == WPL_ERR_ABORTED && comm_.was_told_to_abort())) {
    return std::nullopt;
  }
  return Error(*failure, "on the GPU: {}", failure->what());
}

void PortFailures::tend(Clock::time_point now) {
  if (!has_unread() || is_reported_) [[likely]] {
    return;
  }
  if (!report_deadline_) {
    report_deadline_.emplace(kReportDelay);
  } else if (report_deadline_->passed(now)) {
    is_reported_ = true;
    if (const std::optional<Error> failure = unread_at_closing()) {
      std::fprintf(stderr, "warpline: rank %d: %s\n", comm_.rank(), failure->what());
    }
  }
}

Error PortFailures::explain(const on_gpu::Failure& failure) const {
  const wpl_status status = failure.status;
  const bool fires = failure.verb == on_gpu::Verb::kFire;
  switch (failure.cause) {
    case Cause::kEnded:
      if (failure.peer >= WPL_ANY_SOURCE && failure.peer < comm_.size()) {
        if (const std::optional<Error> loss = comm_.receiver().why_hopeless(failure.peer);
            loss && loss->status() == status) {
          return *loss;
        }
      }
      if (!fires && status == WPL_ERR_PEER_LOST) {
        return {status, "rank {} has died or closed the comm", failure.peer};
      }
      if (!fires) {
        return {status, "{}", region_is_gone(failure.peer).what()};
      }
      if (nic_failure_ && nic_failure_->status() == status) {
        return *nic_failure_;
      }
      return {status, "{} destroyed the channel",
              status == WPL_ERR_CANCELLED ? "this rank" : "the other end has"};
    case Cause::kDeadline:
      return {status, "timed out: {}",
              fires ? "the other end has not been fired" : "nothing came before its deadline"};
    case Cause::kNoSlot:
      return {status,
              "the port has room for {} receives and as many other operations in flight, "
              "and none is ending",
              on_gpu::kSlots / 2};
    case Cause::kBadSelection:
      return {status,
              "the selection has more slices than the channel's `max_slices`, or one that "
              "is out of range"};
    case Cause::kTooLong:
      return {status, "the message is longer than the receiving end's buffer"};
    case Cause::kOutsideWindow:
      return {status,
              "it is outside the window, writes to a read-only region, or has a signal that "
              "is not aligned to 8 bytes"};
    default:
      return {status,
              "a kernel passed a bad argument, such as a null pointer, or more than {} "
              "outside global memory",
              format_bytes(on_gpu::kSlotBytes)};
  }
}

}  // namespace wpl
