#include "core/progress/engine.hpp"

#include "core/farewell.hpp"

namespace wpl {
namespace {

/// Often enough to report a dead peer promptly, and seldom enough that the system call is free.
constexpr Duration kTendingPeriod = std::chrono::milliseconds(1);

}  // namespace

ProgressEngine::ProgressEngine(Comm& owner, std::shared_ptr<ContextServices> context,
                               bool thread_safe, int rank, int size)
    : progress_flags(*this, *context),
      services_(std::move(context)),
      biased_lock_(thread_safe),
      protocols_(owner, progress_flags, rank, size) {}

void ProgressEngine::unlock_mutex(bool changed, Role role) noexcept {
  const std::uint32_t polls = progress_flags.polls.load(std::memory_order_relaxed);
  if (role == Role::kNonOwner) {
    polls_by_non_owner_ = polls;
  } else {
    progress_flags.owner_seen.store(true, std::memory_order_relaxed);
    if (polls != polls_by_non_owner_) {
      progress_flags.owner_polled.store(true, std::memory_order_relaxed);
    }
  }
  if (changed) {
    sleepers_.wake_all();
  }
  note_holder(false);
  biased_lock_.unlock();
}

// ---- Polling -----------------------------------------------------------------------------------

bool ProgressEngine::poll_network(bool for_watchdog) {
  const std::uint32_t period = links_.network ? links_.network->traits.poll_period : INT32_MAX;
  progress_flags.full_poll_at.store(progress_flags.polls.load(std::memory_order_relaxed) + period,
                                    std::memory_order_relaxed);
  if (for_watchdog) {
    protocols_.sender.note_stalls(false);
  }
  return links_.network && links_.network->poll();
}

// A late rank may hold a peer's argument check, and not yet have read the kGaveUp behind it. A
// local peer raises an alert when it gives up. A remote one cannot, so the network is polled unless
// we were here a moment ago, in which case no rank can have given up on us.
void ProgressEngine::catch_up(bool alerted) noexcept {
  constexpr int kMostLocalPolls = 256;
  constexpr int kMostNetworkPolls = 4;
  const Clock::time_point now = Clock::now();
  const bool is_late = now - std::exchange(caught_up_, now) >= kTendingPeriod;
  for (int polls = 0; alerted && polls < kMostLocalPolls && progress(Reach::kMostlyLocal);
       ++polls) {
  }
  for (int polls = 0; links_.network && is_late && polls < kMostNetworkPolls; ++polls) {
    if (!progress(Reach::kEverywhere)) {
      break;
    }
  }
}

bool ProgressEngine::progress_pending() {
  bool active = protocols_.progress_transfers();
  active |= hooks().ask_busy(&ProgressHook::poll);
  if (active) {
    flush();
  }
  state().has_work = protocols_.has_work();
  return active;
}

bool ProgressEngine::tend(Clock::time_point now, bool force_events) noexcept {
  assert_locked();
  const bool due = now - progress_flags.tended.load(std::memory_order_relaxed) >= kTendingPeriod;
  if (!due && !force_events) {
    return false;
  }
  return or_abort([&] {
    bool active = false;
    if (due) {
      active = links_.local->tend();
      // The link relies on a whole period passing before the next call, and `now` may be old.
      progress_flags.tended.store(Clock::now(), std::memory_order_relaxed);
      state().copier.check_devices();
      check_shortages();
      protocols_.sender.note_stalls(false);
    }
    active |= links_.events.dispatch();
    return (due && hooks().ask_all(&ProgressHook::tend, now)) || active;
  });
}

bool ProgressEngine::poll_each_hook() noexcept {
  return or_abort([&] {
    const bool active = hooks().ask_all(&ProgressHook::poll);
    if (active && state().has_work) {
      progress_pending();
    }
    if (active) {
      flush();
    }
    return active;
  });
}

bool ProgressEngine::on_idle(bool for_long) noexcept {
  return or_abort([&] {
    const bool reading = protocols_.receiver.rndv().read_stalled_streams();
    const bool tended =
        for_long && !hooks().empty() && hooks().ask_all(&ProgressHook::tend, Clock::now());
    const bool stalled = for_long && protocols_.sender.note_stalls(true);
    return protocols_.receiver.start_prefetches(!for_long) || reading || tended || stalled;
  });
}

Duration ProgressEngine::longest_sleep(Clock::time_point now) const noexcept {
  Duration longest = kForever;
  protocols_.hooks.for_each(
      [&](ProgressHook& hook) { longest = std::min(longest, hook.longest_sleep(now)); });
  return longest;
}

// ---- Failing -----------------------------------------------------------------------------------

void ProgressEngine::check_shortages() {
  const unsigned latest = services_->shortages();
  if (std::exchange(shortages_seen_, latest) != latest &&
      (links_.network || progress_flags.adopted.load())) {
    throw std::bad_alloc();
  }
}

void ProgressEngine::abort_on_exception() noexcept {
  shut_down(current_error(), kFarewellOfFailure, Link::Leaving::kAtOnce);
}

// Every peer becomes lost, even this rank. Requests with GPU copies in flight end when those do.
std::optional<Error> ProgressEngine::shut_down(const Error& why, std::string_view farewell,
                                               Link::Leaving leaving) noexcept {
  if (aborted_) {
    return std::nullopt;
  }
  aborted_ = why;
  links_.local->close(farewell, leaving);
  std::optional<Error> trouble =
      links_.network ? links_.network->close(farewell, leaving) : std::nullopt;
  for (Peer& each : state().peers) {
    each.loss = why;
  }
  // With every peer lost no frame is queued and nothing is matched, so this allocates nothing.
  // Posted receives go first, lest they match a message that another one gives up.
  for (const bool posted : {true, false}) {
    state().requests.for_each_in_flight([&](Request& request) {
      if ((request.stage() == Stage::kPosted) != posted) {
        return;
      }
      if (request.stage() == Stage::kReceiving && request.transfer == 0) {
        state().requests.fail(request, why);  // An exception came before any engine had taken it.
      } else {
        withdraw(request, why);
      }
    });
  }
  for (int other = 0; other < state().size; ++other) {
    or_abort([&] { protocols_.end_traffic_with(other); });
  }
  return trouble;
}

}  // namespace wpl
