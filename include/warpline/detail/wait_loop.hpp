// The loop in which a team waits for any operation. Between polls it serves the job queue, and
// checks the deadline and the abort status, so every wait ends with a status.
//
// The operation is a Work (ProxyWait, WordWait, Firing and others), which has:
//
//   bool attempt(team, port, request)        ends the request if it can, and never waits
//   Word abort_status<Team>(port, request)   for the leader: why it can never end, or 0
//   void roll_back(team, request, why)       undoes what a failed request had begun
#pragma once

#include <warpline/detail/job_queue.hpp>

namespace warpline::device::detail {

/// Where somebody else must end an operation at its deadline, the team waits this much longer. That
/// guards against a host or a peer that is stuck.
inline constexpr Word kGraceNs = Word{10} * 1000 * 1000 * 1000;

/// The threads' clocks may differ, so only the leader's deadline is ever checked.
template <class Team>
WPL_ON_GPU DeviceRequest make_request(Verb verb, std::int32_t peer, Word tag, Word timeout_us) {
  const Word deadline_ns = timeout_us != 0 ? Team::now_ns() + timeout_us * 1000 : 0;
  return {{WPL_PENDING, peer, tag, 0, 0}, deadline_ns, 0,     nullptr,
          DeviceRequest::kNoSlot,         verb,        false, false};
}

WPL_ON_GPU bool has_ended(const DeviceRequest& request) {
  return request.result.status != WPL_PENDING;
}

WPL_ON_GPU void succeed(DeviceRequest& request, Word bytes) {
  request.result.status = WPL_OK;
  request.result.bytes = bytes;
  request.result.message_bytes = bytes;
}

/// Records a failure for wpl_port_status, unless an earlier one is still unread.
template <class Team>
WPL_ON_GPU void note_failure(Team team, const PortHandle& port, const DeviceRequest& request,
                             wpl_status status, Cause cause) {
  if (team.is_leader() && !request.reports_to_host && Team::load(&port.control->unread) == 0) {
    const Word failure = Failure{status, request.result.peer, request.verb, cause}.pack();
    Team::store(&port.control->unread, failure);
    if (Team::load(&port.control->failure) == 0) {
      Team::store(&port.control->failure, failure);
    }
    Team::fence_system();
  }
}

template <class Team>
WPL_ON_GPU void fail(Team team, const PortHandle& port, DeviceRequest& request, wpl_status status,
                     Cause cause) {
  note_failure(team, port, request, status, cause);
  request.result = {status, request.result.peer, request.result.tag, 0, 0};
}

/// The part of a wait that crosses PCIe. Returns why the wait must end, or WPL_OK.
template <class Team, class Work>
WPL_ON_GPU wpl_status slow_poll(Team team, const PortHandle& port, const DeviceRequest& request,
                                const Work& work, Word& next_check_ns) {
  constexpr unsigned kStatusBits = 8;
  // Abort statuses are in host memory, where all waiting teams queue up for the same few words.
  constexpr Word kCheckPeriodNs = 500 * 1000;
  Word outcome = 0;
  if (team.is_leader()) {
    const Word now = Team::now_ns();
    Team::store(&port.job_queue.ring->heartbeat, now);
    const bool is_late = request.deadline_ns != 0 && now > request.deadline_ns;
    const bool checks = is_late || now >= next_check_ns;
    outcome = checks ? work.template abort_status<Team>(port, request) : 0;
    next_check_ns = checks || next_check_ns == kNotYet ? now + kCheckPeriodNs : next_check_ns;
    outcome = outcome == 0 && is_late ? as_abort_status(WPL_ERR_TIMEOUT) : outcome;
    outcome |= try_take_job<Team>(port.job_queue) << kStatusBits;
  }
  outcome = team.broadcast(outcome);
  if (outcome >> kStatusBits != 0) {
    do_job(team, port.job_queue, outcome >> kStatusBits);
  }
  return status_of(outcome % (1U << kStatusBits));
}

/// With `once` this is a test: it returns after one slow poll, even if the request has not ended.
template <class Team, class Work>
WPL_ON_GPU void wait(Team team, const PortHandle& port, DeviceRequest& request, const Work& work,
                     bool once = false) {
  // One slow poll takes as long as ten polls of GPU memory, and a mapped channel never needs it.
  const unsigned period =
      request.slot == DeviceRequest::kNoSlot && request.verb == Verb::kFire ? 64 : 8;
  unsigned polls = request.slot == DeviceRequest::kNoSlot ? 32 : period;
  Word next_check_ns = once ? 0 : kNotYet;
  // What a peer did before it was lost still counts, so one more attempt follows an abort status.
  wpl_status why = WPL_OK;
  while (!has_ended(request) && !work.attempt(team, port, request)) {
    if (why != WPL_OK) {
      work.roll_back(team, request, why);
      fail(team, port, request, why, why == WPL_ERR_TIMEOUT ? Cause::kDeadline : Cause::kEnded);
    } else if (once || request.needs_jobs || --polls == 0) {
      why = slow_poll(team, port, request, work, next_check_ns);
      polls = period;
      if (once && why == WPL_OK) {
        return;
      }
    }
    Team::pause();
  }
}

}  // namespace warpline::device::detail
