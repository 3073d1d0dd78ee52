// An attempt at a send on a FIFO.
#pragma once

#include <warpline/detail/fifo_eager.hpp>
#include <warpline/detail/fifo_pipes.hpp>

namespace warpline::device::detail {

/// The phases of a send's leading block, until its data has gone or it has been granted pipes.
template <class Team>
class FifoSend {
 public:
  WPL_ON_GPU explicit FifoSend(FifoCall<Team>& call)
      : call_(call), team_(call.team), message_(call.message), gate_(&call.entry->sends) {}

  /// For kGate and kRoom.
  WPL_ON_GPU void post() {
    const bool is_short = message_.bytes <= kFifoEagerBytes;
    const Word room = Team::load(&gate_->cursor);
    const Word alive_ns = Team::load(&gate_->alive_ns);
    EagerWriter writer(team_, message_.data, is_short ? static_cast<unsigned>(message_.bytes) : 0);
    if (call_.phase == Phase::kGate && !call_.try_enter(gate_, nullptr)) {
      return;
    }
    call_.phase = Phase::kRoom;
    call_.load_entry_if_missing();
    const Word ticket = call_.admission.ticket();
    const auto has_room = [&]() -> Word { return is_free(ticket) ? 1 : 0; };
    if (WPL_RARELY(!team_.all(ticket < room)) && poll_briefly(team_, has_room) == 0) {
      return;
    }
    const unsigned slot = ticket % kFifoSlots;
    const Word flag = fifo_flag(ticket);
    clear_slot_if_due(team_, call_.remote->eager[slot], ticket);
    if (team_.is_leader()) {
      Envelope& envelope = call_.remote->ring.envelopes[slot];
      Team::store_pair(&envelope.tag, LlPair::of(flag, message_.tag));
      Team::store_pair(&envelope.bytes, LlPair::of(flag, message_.bytes));
    }
    writer.write(call_.remote->eager[slot], flag);
    find_room(ticket, room);
    if (!is_short) {
      call_.phase = Phase::kGrant;
      return;
    }
    if (WPL_RARELY(!team_.all(!team_.is_leader() || !is_peer_lost(alive_ns)))) {
      call_.phase = Phase::kProxy;
      return;
    }
    if (team_.is_leader()) {
      // The copy that shows the host this count then makes the slot visible to the peer's host.
      Team::fence_gpu();
      leave<Team>(gate_);
    }
    call_.phase = Phase::kDone;
  }

  WPL_ON_GPU void take_grant() {
    call_.load_entry_if_missing();
    const Word ticket = call_.admission.ticket();
    const unsigned slot = ticket % kFifoSlots;
    const Word grant = poll_briefly(team_, [&] {
      const Grant latest{Team::load(&call_.own->clear_to_send[slot])};
      call_.count_helpers();
      const bool is_possible =
          latest.pipes() != 0 && latest.pipe(0) + latest.pipes() <= call_.pipes();
      return latest.ticket() == ticket && is_possible ? latest.word : 0;
    });
    if (WPL_RARELY(grant == 0)) {
      return;
    }
    call_.start_copying({grant}, message_.bytes);
    if (team_.is_leader()) {
      Team::store(&call_.own->freed[slot], ticket + 1);
      leave<Team>(gate_);
    }
  }

 private:
  /// The host closes the gate of a peer that is lost, but that takes a job or the driver. So a
  /// short send, which waits for nothing, looks for itself unless another has done so a moment ago.
  [[nodiscard]] WPL_ON_GPU bool is_peer_lost(Word alive_ns) const {
    constexpr Word kFreshNs = Word{1000} * 1000;
    const Word now = Team::now_ns();
    if (!WPL_RARELY(now - alive_ns > kFreshNs)) {
      return false;
    }
    if (Team::load(&call_.port.losses[message_.peer]) != 0) {
      return true;
    }
    Team::store(&gate_->alive_ns, now);
    return false;
  }

  [[nodiscard]] WPL_ON_GPU bool is_free(Word ticket) const {
    return Team::load(&call_.own->freed[ticket % kFifoSlots]) + kFifoSlots > ticket;
  }

  /// Looks for free slots ahead of later sends, which saves each of them a round trip.
  WPL_ON_GPU void find_room(Word ticket, Word room) const {
    if (team_.thread() < team_.scouts()) {
      room = team_.read_scout(room, 0);
      if (ticket + kFifoSlots / 2 >= room) {
        room += team_.count_leading(is_free(room + team_.thread()));
        if (team_.is_leader()) {
          Team::store(&gate_->cursor, room);
        }
      }
    }
  }

  FifoCall<Team>& call_;
  const Team team_;
  const Message& message_;
  Gate* const gate_;
};

template <class Team>
WPL_ON_GPU void lead_send(FifoCall<Team>& call) {
  if (call.phase <= Phase::kRoom) {
    FifoSend<Team>(call).post();
  }
  if (call.phase == Phase::kGrant) {
    FifoSend<Team>(call).take_grant();
  }
}

}  // namespace warpline::device::detail
