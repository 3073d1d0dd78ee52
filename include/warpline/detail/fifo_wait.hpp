// What a message on a FIFO does between two attempts: it serves the job queue, checks its deadline,
// its peer and its gate, and goes to the proxy.
#pragma once

#include <warpline/detail/fifo_receive.hpp>
#include <warpline/detail/fifo_send.hpp>
#include <warpline/detail/proxy_commands.hpp>

namespace warpline::device::detail {

WPL_ON_GPU wpl_device_completion success_of(const Message& message, const Progress& progress) {
  const Word bytes = message.sends() ? message.bytes : progress.plan.bytes;
  return {WPL_OK, message.peer, message.tag, bytes, bytes};
}

/// Its steps are not inlined, so that a kernel needs only as many registers as the largest.
template <class Team>
class MessageWait {
 public:
  WPL_ON_GPU MessageWait(Team team, const PortHandle& port, const Message& message,
                         Progress& progress)
      : team_(team),
        port_(port),
        message_(message),
        progress_(progress),
        request_(make_request<Team>(message.verb, message.peer, message.tag, message.timeout_us)),
        deadline_ns_(request_.deadline_ns),
        began_ns_(Team::now_ns()),
        moved_ns_(began_ns_) {}

  WPL_ON_GPU wpl_device_completion run() {
    WPL_ROLLED
    while (progress_.phase != Phase::kDone) {
      if (progress_.phase == Phase::kProxy) {
        post_to_proxy();
        await_proxy();
        continue;
      }
      // What a peer did before it was lost still counts, so one more attempt follows the check.
      const Word before = place();
      attempt();
      if (place() != before) {
        moved_ns_ = Team::now_ns();
        why_ = WPL_OK;
      } else if (why_ != WPL_OK) {
        give_up(why_);
        why_ = WPL_OK;
      } else {
        why_ = check();
      }
    }
    return has_ended(request_) ? request_.result : success_of(message_, progress_);
  }

  /// As a Work, for slow_poll().
  template <class>
  [[nodiscard]] WPL_ON_GPU Word abort_status(const PortHandle& port,
                                             const DeviceRequest& /*request*/) const {
    return Team::load(progress_.phase == Phase::kProxy ? &port.control->closed
                                                       : &port.losses[message_.peer]);
  }

 private:
  /// Nothing has failed, but the message cannot go on where it is.
  static constexpr wpl_status kMustLeave = WPL_ERR_CANCELLED;

  [[nodiscard]] WPL_ON_GPU Word place() const {
    return Word{progress_.round} << 32 | progress_.lane << 8 |
           static_cast<unsigned>(progress_.phase);
  }
  [[nodiscard]] WPL_ON_GPU FifoCall<Team> make_call() const {
    return {team_, port_, message_, progress_};
  }
  [[nodiscard]] WPL_ON_GPU Gate* gate() const {
    PeerEntry& entry = port_.peers[message_.peer];
    return message_.sends() ? &entry.sends : &entry.receives;
  }
  [[nodiscard]] WPL_ON_GPU bool as_leader_sees(bool value) const {
    return team_.broadcast(value ? 1 : 0) != 0;
  }

  /// Whether the message waits for the peer to start something, and so can still return.
  [[nodiscard]] WPL_ON_GPU bool may_return() const {
    return progress_.phase >= Phase::kTurn && progress_.phase <= Phase::kMatch;
  }

  WPL_ON_GPU void attempt() {
    if (progress_.phase >= Phase::kPlan) {
      message_.sends() ? step<&copy_out<Team>>() : step<&copy_in<Team>>();
    } else {
      message_.sends() ? step<&lead_send<Team>>() : step<&lead_receive<Team>>();
    }
  }
  template <void (*kStep)(FifoCall<Team>&)>
  WPL_OUT_OF_LINE void step() {
    FifoCall<Team> call = make_call();
    kStep(call);
    progress_ = call;
  }

  /// One block copies about 25 bytes a nanosecond. So doing without the helpers adds less than a
  /// tenth to the wait, unless the message is very long.
  WPL_OUT_OF_LINE void dismiss_helpers_if_late() {
    constexpr Word kLeastNs = Word{1000} * 1000;
    constexpr Word kMostNs = Word{100} * 1000 * 1000;
    const Word waited_ns = Team::now_ns() - began_ns_;
    const bool is_late =
        waited_ns > kMostNs || (waited_ns > kLeastNs && waited_ns > message_.bytes / 2);
    if (progress_.has_helpers && as_leader_sees(is_late)) {
      dismiss_helpers();
    }
  }
  WPL_ON_GPU void dismiss_helpers() {
    FifoCall<Team> call = make_call();
    call.dismiss_helpers();
    progress_.has_helpers = false;
  }

  /// Any other wait is for a block that is running. A message that has been claimed can no longer
  /// be left for another receive, so it outlasts its deadline unless it makes no progress at all.
  WPL_OUT_OF_LINE wpl_status check() {
    // A short send must end even if nothing is received, so a send waits only a moment for room.
    constexpr Word kRoomPatienceNs = Word{2} * 1000 * 1000;
    dismiss_helpers_if_late();
    const Word stalled_ns = moved_ns_ + kGraceNs;
    request_.deadline_ns =
        may_return() || deadline_ns_ == 0 || deadline_ns_ > stalled_ns ? deadline_ns_ : stalled_ns;
    const wpl_status why = slow_poll(team_, port_, request_, *this, next_check_ns_);
    bool must_leave = false;
    if (team_.is_leader() && may_return()) {
      must_leave =
          Team::load(&gate()->state) % 2 == 0 ||
          (progress_.phase == Phase::kRoom && Team::now_ns() - moved_ns_ > kRoomPatienceNs);
    } else if (team_.is_leader() && progress_.phase == Phase::kCopy && !message_.sends()) {
      FifoCall<Team> call = make_call();
      must_leave = PipeTransfer<Team>(call).is_withdrawn();
    }
    return as_leader_sees(must_leave) ? kMustLeave : why;
  }

  WPL_OUT_OF_LINE void give_up(wpl_status why) {
    const Phase phase = progress_.phase;
    // The run's first member always asks the gate, unless it has given up on a stuck host.
    if (phase == Phase::kGate && why != WPL_ERR_TIMEOUT) {
      return;
    }
    FifoCall<Team> call = make_call();
    if (phase == Phase::kGrant && team_.is_leader()) {
      const Word ticket = call.admission.ticket();
      Team::store(&call.remote->withdrawn[ticket % kFifoSlots], ticket + 1);
    }
    if (may_return()) {
      call.phase = Phase::kProxy;
    } else if (why == kMustLeave) {
      give_up_claim(call);
    } else {
      call.leave_if_in_gate();
      if (why == WPL_ERR_TIMEOUT && phase != Phase::kGate && team_.is_leader()) {
        Team::store(&port_.troubles[message_.peer], kPeerStalled);
      }
      fail(team_, port_, request_, why, why == WPL_ERR_TIMEOUT ? Cause::kDeadline : Cause::kEnded);
      call.phase = Phase::kDone;
    }
    progress_ = call;
  }

  /// For a message that has been withdrawn. The receive returns to the proxy with its ticket.
  WPL_ON_GPU void give_up_claim(FifoCall<Team>& call) const {
    const PipeTransfer<Team> transfer(call);
    const Word ticket = call.plan.grant.ticket();
    if (call.share == 0) {
      transfer.stop_helpers();
      if (team_.is_leader()) {
        Team::store(&call.own->ring.given_up[ticket % kFifoSlots], ticket + 1);
      }
    }
    transfer.give_back();
    call.is_in_gate = false;
    call.phase = call.share == 0 ? Phase::kProxy : Phase::kDone;
  }

  WPL_OUT_OF_LINE void post_to_proxy() {
    constexpr Word kNsPerUs = 1000;
    const Admission::Kind kind = progress_.admission.kind();
    const bool is_returned = kind == Admission::kAdmitted;
    Command command{};
    command.verb = message_.verb;
    command.peer = message_.peer;
    command.tag = message_.tag;
    command.data = message_.data;
    command.bytes = message_.bytes;
    command.timeout_us = message_.timeout_us;
    command.waited_us = (Team::now_ns() - began_ns_) / kNsPerUs;
    command.allocation = message_.allocation;
    command.value = progress_.admission.ticket();
    command.chain = is_returned ? Chain{} : message_.run;
    // A run can try the gate again only as a whole.
    const bool may_retry = is_returned ? message_.run.length <= 1 : kind == Admission::kClosed;
    const bool is_before_pair = !is_returned && !has_pair();
    command.flags = (may_retry ? Command::kMatchable : 0U) |
                    (is_returned ? Command::kReturned : 0U) |
                    (is_before_pair ? Command::kBeforePair : 0U);
    request_.deadline_ns = deadline_ns_;
    post(team_, port_, request_, command);
    if (is_before_pair) {
      dismiss_helpers();
    }
    if (has_ended(request_) && is_returned && team_.is_leader()) {
      Team::fence_gpu();
      leave<Team>(gate());
      Team::store(&port_.troubles[message_.peer], kTicketDropped);
    }
  }

  /// The answer is WPL_PENDING if the message is to try its gate again.
  WPL_ON_GPU void await_proxy() {
    constexpr unsigned kPollsPerCheck = 8;
    wpl_status why = WPL_OK;
    WPL_ROLLED
    for (unsigned polls = 1; !has_ended(request_) && !has_answer(); ++polls) {
      if (why != WPL_OK) {
        fail(team_, port_, request_, why,
             why == WPL_ERR_TIMEOUT ? Cause::kDeadline : Cause::kEnded);
      } else if (request_.needs_jobs || polls % kPollsPerCheck == 0) {
        dismiss_helpers_if_late();
        why = check_proxy();
      }
      Team::pause();
    }
    progress_.phase = has_ended(request_) ? Phase::kDone : Phase::kGate;
    moved_ns_ = Team::now_ns();
  }
  WPL_OUT_OF_LINE bool has_answer() { return ProxyWait().attempt(team_, port_, request_); }
  WPL_OUT_OF_LINE wpl_status check_proxy() {
    return slow_poll(team_, port_, request_, *this, next_check_ns_);
  }
  [[nodiscard]] WPL_ON_GPU bool has_pair() const {
    return as_leader_sees(Team::load(&port_.peers[message_.peer].shape) != 0);
  }

  const Team team_;
  const PortHandle& port_;
  const Message& message_;
  Progress& progress_;
  DeviceRequest request_;
  const Word deadline_ns_;  ///< Only the leader's times count.
  const Word began_ns_;
  Word moved_ns_;  ///< When the message last made progress.
  Word next_check_ns_ = kNotYet;
  wpl_status why_ = WPL_OK;  ///< Why to give up, unless the next attempt makes progress.
};

}  // namespace warpline::device::detail
