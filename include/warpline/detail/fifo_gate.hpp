// The gate through which the sends to a peer, or the receives from it, enter the FIFO.
//
// The host is the authority on matching. It offloads one direction of a pair to the GPUs by opening
// a gate on each, and takes it back by closing them. An operation adds 1 to the ticket in the
// gate's state, and learns from the old value whether the gate is open.
//
//   - If it is open, the operation holds that ticket until it adds 1 to `left`, or returns to the
//     proxy with the ticket.
//   - If it is closed, the operation takes its 1 back, unless the gate has opened again since.
//
// So the ticket of a closed gate is never below the number of tickets held or given up. When it
// equals those given up, the host knows that no operation is still matching.
//
// A tagged message that the FIFO cannot carry is a detour: it goes straight to the proxy, which
// then closes the gate. A later operation must not overtake it meanwhile. So kernels count detours
// before they post them, and the host writes, when it opens the gate, how many it has seen. An
// operation that finds the two counts unequal follows the detour.
#pragma once

#include <warpline/detail/abi.hpp>

namespace warpline::device::detail {

/// A gate's answer. It is the gate's old state with a Kind as its first byte, and so is never 0.
struct Admission {
  enum Kind : Word { kAdmitted = 1, kClosed, kAfterDetour };

  [[nodiscard]] WPL_ON_GPU Kind kind() const { return static_cast<Kind>(word & 0xff); }
  [[nodiscard]] WPL_ON_GPU Word ticket() const { return word >> Gate::kTicketShift; }

  Word word;
};

template <class Team>
WPL_ON_GPU void leave(Gate* gate, Word tickets = 1) {
  Team::add_global(&gate->left, tickets);
}

/// Draws `count` tickets, for one thread. `wildcards` is the gate that counts the receives from any
/// source, or null for a send.
template <class Team>
WPL_ON_GPU Admission enter(Gate* gate, const Gate* wildcards, Word count) {
  const Word step = count << Gate::kTicketShift;
  const Word state = Team::add_global(&gate->state, step);
  const Word seen = Team::load(&gate->detours_seen);
  const Word detours =
      Team::load(&gate->detours) + (wildcards != nullptr ? Team::load(&wildcards->detours) : 0);
  if (WPL_RARELY(state % 2 == 0)) {
    // Epoch 0 has never been open, and opening overwrites the ticket.
    const Word epoch = Gate::epoch_in(state);
    WPL_ROLLED
    for (Word now = state + step; epoch != 0 && Gate::epoch_in(now) == epoch;) {
      const Word expected = now;
      if ((now = Team::compare_swap(&gate->state, expected, expected - step)) == expected) {
        break;
      }
    }
    return {Admission::kClosed};
  }
  // `seen` may have been loaded just before the gate opened.
  if (WPL_RARELY(detours != seen) && detours != Team::load(&gate->detours_seen)) {
    leave<Team>(gate, count);
    return {Admission::kAfterDetour};
  }
  return {state};
}

}  // namespace warpline::device::detail
