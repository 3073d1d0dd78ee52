// How a receive finds its message in a FIFO's ring.
//
// The scouts look at consecutive tickets. They pass a message that has been claimed or has another
// tag, and never a ticket whose envelope has not come, since that may be an earlier match. A
// compare-and-swap on the slot's `claimed` decides between receives that find the same message.
#pragma once

#include <warpline/detail/fifo_call.hpp>

namespace warpline::device::detail {

/// A message that a receive matches, in one word that is never 0.
struct Found {
  static constexpr Word kLong = 0xfffe;
  static constexpr Word kTooLong = 0xffff;  ///< It does not fit the buffer, and is left unclaimed.

  [[nodiscard]] WPL_ON_GPU Word ticket() const { return (word >> 16) - 1; }

  /// Returns a short message's length, or one of the two constants.
  [[nodiscard]] WPL_ON_GPU unsigned length() const { return word & 0xffff; }

  Word word;
};

template <class Team>
class FifoMatcher {
 public:
  /// `cursor` is the gate's, which may have been loaded before the gate opened.
  WPL_ON_GPU FifoMatcher(FifoCall<Team>& call, Word cursor) : call_(call), cursor_(cursor) {
    if (is_scout()) {
      WPL_ROLLED
      while (WPL_RARELY(Gate::epoch_in(cursor_) != Gate::epoch_in(call.admission.word))) {
        cursor_ = Team::load(&call.entry->receives.cursor);
      }
      cursor_ = call.team.read_scout(cursor_, 0);
    }
    ticket_ = unclaimed_ = cursor_ >> Gate::kTicketShift;
  }

  /// Polls for a while. It starts the claim of what it finds and does not wait for that, so that
  /// the team can load the message meanwhile.
  WPL_ON_GPU Found find() {
    Word found = 0;
    if (is_scout()) {
      WPL_ROLLED
      for (unsigned polls = 0; polls < kQuickPolls;) {
        const Word before = ticket_;
        if ((found = look()) != 0) {
          break;
        }
        polls += ticket_ == before ? 1 : 0;
        Team::pause();
      }
    }
    return {call_.team.broadcast(found)};
  }

  /// For the scouts: the length of the message that was found.
  [[nodiscard]] WPL_ON_GPU Word bytes() const { return bytes_; }

  /// For the whole team. If the claim has succeeded, it tells later receives where to begin.
  WPL_ON_GPU bool has_claimed() {
    if (!call_.team.all(before_ == expected_)) {
      return false;
    }
    if (call_.team.is_leader()) {
      const Word unclaimed = unclaimed_ + (unclaimed_ == ticket_ ? 1 : 0);
      const Word epoch = Gate::epoch_in(cursor_) << Gate::kEpochShift;
      Team::compare_swap(&call_.entry->receives.cursor, cursor_,
                         unclaimed << Gate::kTicketShift | epoch);
    }
    return true;
  }

 private:
  [[nodiscard]] WPL_ON_GPU bool is_scout() const {
    return call_.team.thread() < call_.team.scouts();
  }

  /// For the scouts. Returns a Found, or 0.
  WPL_ON_GPU Word look() {
    const Team team = call_.team;
    FifoRing& ring = call_.own->ring;
    const Word ticket = ticket_ + team.thread();
    const unsigned slot = ticket % kFifoSlots;
    const Word claimed = Team::load(&ring.claimed[slot]);
    const LlPair tag = Team::load_pair(&ring.envelopes[slot].tag);
    const LlPair bytes = Team::load_pair(&ring.envelopes[slot].bytes);
    const bool is_claimed = claimed > ticket;
    const bool is_here = tag.has(fifo_flag(ticket)) && bytes.has(fifo_flag(ticket));
    const bool matches = !is_claimed && is_here && tag.value() == call_.message.tag;
    const unsigned passed = team.count_leading(is_claimed || (is_here && !matches));
    if (unclaimed_ == ticket_) {
      unclaimed_ += team.count_leading(is_claimed);
    }
    ticket_ += passed;
    if (team.count_leading(!matches || ticket != ticket_) == team.scouts()) {
      return 0;
    }
    bytes_ = team.read_scout(bytes.value(), passed);
    const bool fits = bytes_ <= call_.message.bytes;
    expected_ = before_ = claimed;
    if (fits && ticket == ticket_) {
      before_ = Team::compare_swap_own(&ring.claimed[slot], claimed, ticket + 1);
    }
    return (ticket_ + 1) << 16 | (!fits                      ? Found::kTooLong
                                  : bytes_ > kFifoEagerBytes ? Found::kLong
                                                             : bytes_);
  }

  FifoCall<Team>& call_;
  Word cursor_;
  Word ticket_;     ///< The first ticket that has not been passed.
  Word unclaimed_;  ///< Every message below this has been claimed.
  Word bytes_ = 0;
  Word expected_ = 0;  ///< These two differ in a scout that has lost a claim.
  Word before_ = 0;
};

}  // namespace warpline::device::detail
