// An attempt at a receive on a FIFO.
#pragma once

#include <warpline/detail/fifo_eager.hpp>
#include <warpline/detail/fifo_match.hpp>
#include <warpline/detail/fifo_pipes.hpp>

namespace warpline::device::detail {

/// The phases of a receive's leading block, until it has a short message or has granted pipes.
template <class Team>
class FifoReceive {
 public:
  WPL_ON_GPU explicit FifoReceive(FifoCall<Team>& call)
      : call_(call), team_(call.team), message_(call.message) {}

  /// For kGate, kTurn and kMatch.
  WPL_ON_GPU void match() {
    Gate* const gate = &call_.entry->receives;
    const Word cursor = Team::load(&gate->cursor);
    if (call_.phase == Phase::kGate &&
        !call_.try_enter(gate, &call_.port.peers[WPL_ANY_SOURCE].receives)) {
      return;
    }
    const auto has_turn = [&]() -> Word {
      return Team::load(&message_.turn->matched) == name_of(call_.admission.ticket()) ? 1 : 0;
    };
    if (message_.run.position != 0 && call_.phase != Phase::kMatch &&
        poll_briefly(team_, has_turn) == 0) {
      call_.phase = Phase::kTurn;
      return;
    }
    call_.phase = Phase::kProxy;
    call_.load_entry_if_missing();
    FifoMatcher<Team> matcher(call_, cursor);
    const Found found = matcher.find();
    if (WPL_RARELY(found.length() == Found::kTooLong)) {
      return;
    }
    call_.phase = Phase::kMatch;
    if (!WPL_RARELY(found.word == 0)) {
      found.length() != Found::kLong ? take_short(matcher, found) : take_long(matcher, found);
    }
  }

  /// For kData.
  WPL_ON_GPU void read_again() {
    call_.load_entry_if_missing();
    const unsigned slot = call_.plan.grant.ticket() % kFifoSlots;
    EagerReader reader(team_, message_.data, call_.own->eager[slot],
                       static_cast<unsigned>(call_.plan.bytes));
    read(reader);
  }

  /// For kPipes.
  WPL_ON_GPU void ask_again() {
    call_.load_entry_if_missing();
    grant(wanted(call_.plan.grant.ticket(), call_.plan.bytes), 0);
  }

 private:
  /// Turn::matched is never cleared, and may next serve another peer. So no two receives of a port
  /// have the same name. A peer table has fewer than 65,536 entries.
  [[nodiscard]] WPL_ON_GPU Word name_of(Word ticket) const {
    return (ticket + 1) << Gate::kTicketShift | static_cast<std::uint32_t>(message_.peer);
  }

  WPL_ON_GPU void take_short(FifoMatcher<Team>& matcher, Found found) {
    const unsigned slot = found.ticket() % kFifoSlots;
    EagerReader reader(team_, message_.data, call_.own->eager[slot], found.length());
    if (try_claim(matcher, found, found.length(), Phase::kData)) {
      read(reader);
    }
  }

  // The leader asks for pipes while the claim is still under way.
  WPL_ON_GPU void take_long(FifoMatcher<Team>& matcher, Found found) {
    Word* const taken = &call_.own->pipes_taken;
    const Word bytes = team_.broadcast(matcher.bytes());
    const Grant asked = wanted(found.ticket(), bytes);
    const Word held =
        team_.is_leader() ? bits_of(asked) & ~Team::set_own_bits(taken, bits_of(asked)) : 0;
    if (team_.is_leader()) {
      call_.count_helpers();
    }
    if (try_claim(matcher, found, bytes, Phase::kPipes)) {
      grant(asked, held);
    } else if (team_.is_leader()) {
      Team::clear_own_bits(taken, held);
    }
  }

  WPL_ON_GPU bool try_claim(FifoMatcher<Team>& matcher, Found found, Word bytes, Phase next) {
    if (WPL_RARELY(!matcher.has_claimed())) {
      return false;
    }
    if (message_.run.position + 1 < message_.run.length && team_.is_leader()) {
      Team::store(&message_.turn[1].matched, name_of(call_.admission.ticket() + 1));
    }
    call_.plan = {Grant::of(found.ticket(), 0, 0), bytes, 1};
    call_.is_in_gate = true;
    call_.phase = next;
    return true;
  }

  WPL_ON_GPU void read(EagerReader<Team>& reader) {
    const Word ticket = call_.plan.grant.ticket();
    if (WPL_RARELY(!team_.all(reader.try_read(fifo_flag(ticket))))) {
      return;
    }
    if (team_.is_leader()) {
      Team::store(&call_.remote->freed[ticket % kFifoSlots], ticket + 1);
    }
    call_.leave_if_in_gate();
    call_.phase = Phase::kDone;
  }

  [[nodiscard]] WPL_ON_GPU Grant wanted(Word ticket, Word bytes) const {
    return wanted_pipes(ticket, bytes, call_.has_helpers ? message_.shares : 1, message_.first_pipe,
                        call_.pipes());
  }
  static WPL_ON_GPU Word bits_of(Grant grant) { return pipe_bits(grant.pipe(0), grant.pipes()); }

  /// `held` has a bit for each pipe that the leader has taken so far.
  WPL_ON_GPU void grant(Grant asked, Word held) {
    Word got = 0;
    if (team_.is_leader()) {
      got = WPL_RARELY(held != bits_of(asked))
                ? take_any_pipes<Team>(call_.own, call_.pipes(), asked, held)
                : asked.word;
      if (got != 0) {
        Team::store(&call_.remote->clear_to_send[asked.ticket() % kFifoSlots], got);
      }
    }
    if ((got = team_.broadcast(got)) != 0) {
      call_.start_copying({got}, call_.plan.bytes);
    }
  }

  FifoCall<Team>& call_;
  const Team team_;
  const Message& message_;
};

template <class Team>
WPL_ON_GPU void lead_receive(FifoCall<Team>& call) {
  if (call.phase <= Phase::kMatch) {
    FifoReceive<Team>(call).match();
  } else if (call.phase == Phase::kData) {
    FifoReceive<Team>(call).read_again();
  } else if (call.phase == Phase::kPipes) {
    FifoReceive<Team>(call).ask_again();
  }
}

}  // namespace warpline::device::detail
