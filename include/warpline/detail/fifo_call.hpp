// The state of one block's part in a send or a receive on a FIFO.
//
// An attempt takes the message through as many phases as it can, and returns when one of them has
// polled in vain for a while. All that is slow or rare is in fifo_wait.hpp, between two attempts.
// That keeps an attempt's code short and straight, and its registers few.
#pragma once

#include <warpline/detail/fifo_gate.hpp>
#include <warpline/detail/fifo_helpers.hpp>

namespace warpline::device::detail {

/// A tagged send or receive that one team, or the blocks of a launch, start and wait for.
struct Message {
  [[nodiscard]] WPL_ON_GPU bool sends() const { return verb == Verb::kSend; }

  Verb verb;
  std::int32_t peer;
  Word tag;
  char* data;
  Word bytes;
  Word timeout_us;
  Word allocation = 0;  ///< As in a Command.
  std::uint32_t shares = 1;
  std::uint32_t first_pipe = 0;  ///< A group's long receives ask for different pipes.
  Scratch* scratch = nullptr;
  /// A run is a group's sends to one peer, or its receives with one source and tag. Its first
  /// member draws the tickets of all, which puts them in order. The members' Turns are adjacent.
  Chain run{};
  Turn* turn = nullptr;
  wpl_device_completion* completion = nullptr;  ///< Only a launch has one.
};

/// What a block waits for. It is the same in all the team's threads.
enum class Phase : std::uint32_t {
  kGate,   ///< It waits for the first of its run to draw its ticket.
  kTurn,   ///< A receive waits until the one before it in its run has matched.
  kRoom,   ///< A send waits for its slot.
  kGrant,  ///< A long send waits for its receive.
  kMatch,  ///< A receive waits for its message.
  kData,   ///< It has claimed a short message, and waits for the rest of that.
  kPipes,  ///< It has claimed a long message, and waits for a free pipe.
  kPlan,   ///< A helper waits for the leading block.
  kCopy,   ///< A block waits for a chunk, or for room for one.
  kProxy,  ///< The message is to go to the proxy.
  kDone,
};

/// What lasts from one attempt to the next.
struct Progress {
  Phase phase;
  bool has_helpers;         ///< They are waiting for their plan.
  bool is_in_gate = false;  ///< A receive has claimed a message, and still holds its own ticket.
  std::uint32_t share = 0;  ///< It is 0 for the leading block. A helper learns it as it checks in.
  Admission admission{};
  PipePlan plan{};         ///< Before kCopy, a receive has its message's ticket and length here.
  std::uint32_t lane = 0;  ///< Which of the grant's pipes has the block's next chunk.
  std::uint32_t round = 0;
};

/// One slow poll takes as long as ten polls of GPU memory, so so many come between two.
inline constexpr unsigned kQuickPolls = 64;

/// Has the leader call `poll` a few times, and returns the first result other than 0, if any.
template <class Team, class Poll>
WPL_ON_GPU Word poll_briefly(Team team, Poll poll) {
  Word result = 0;
  if (team.is_leader()) {
    WPL_ROLLED
    for (unsigned i = 0; i < kQuickPolls && (result = poll()) == 0; ++i) {
      Team::pause();
    }
  }
  return team.broadcast(result);
}

template <class Team>
struct FifoCall : Progress {
  WPL_ON_GPU FifoCall(Team its_team, const PortHandle& its_port, const Message& its_message,
                      const Progress& so_far)
      : Progress(so_far),
        team(its_team),
        port(its_port),
        message(its_message),
        entry(port.peers + message.peer) {
    load_entry();
  }

  /// The entry is loaded while the gate is asked, and so perhaps before the host has written it.
  WPL_ON_GPU void load_entry_if_missing() {
    WPL_ROLLED
    while (WPL_RARELY(own == nullptr || remote == nullptr || shape == 0)) {
      load_entry();
    }
  }

  [[nodiscard]] WPL_ON_GPU bool is_same_gpu() const { return shape % 2 != 0; }
  [[nodiscard]] WPL_ON_GPU unsigned pipes() const { return shape / 2; }

  /// Asks the gate, and returns true if the message is admitted. `wildcards` is as for enter().
  WPL_ON_GPU bool try_enter(Gate* gate, const Gate* wildcards) {
    Word word = 0;
    if (message.run.position != 0) {
      word = poll_briefly(team, [&] { return Team::load(&message.turn->admission); });
      if (word != 0 && team.is_leader()) {
        Team::store(&message.turn->admission, 0);
      }
    } else {
      const unsigned count = message.run.length != 0 ? message.run.length : 1;
      word = team.broadcast(team.is_leader() ? enter<Team>(gate, wildcards, count).word : 0);
      WPL_ROLLED
      for (unsigned other = team.thread() + 1; other < count; other += team.threads()) {
        Team::store(&message.turn[other].admission, word + (Word{other} << Gate::kTicketShift));
      }
    }
    admission = {word};
    if (WPL_RARELY(admission.kind() != Admission::kAdmitted)) {
      phase = word != 0 ? Phase::kProxy : Phase::kGate;
      return false;
    }
    return true;
  }

  /// For the leader. Calling it during an earlier wait saves start_copying() a round trip.
  WPL_ON_GPU void count_helpers() {
    helpers_ = has_helpers ? static_cast<unsigned>(Team::load(&message.scratch->arrivals)) : 0;
  }

  /// Starts the leading block's copies, and its helpers'.
  WPL_ON_GPU void start_copying(Grant grant, Word bytes) {
    constexpr unsigned kLooks = 8;  // They are enough for a launch's last blocks to start.
    if (has_helpers && team.is_leader()) {
      WPL_ROLLED
      for (unsigned i = 0; i < kLooks && helpers_ + 1 < message.shares; ++i) {
        Team::pause();
        count_helpers();
      }
      publish<Team>(message.scratch, {grant, bytes, helpers_ + 1});
    }
    plan = {grant, bytes, has_helpers ? static_cast<unsigned>(team.broadcast(helpers_)) + 1 : 1};
    has_helpers = false;
    lane = round = 0;
    phase = Phase::kCopy;
  }

  WPL_ON_GPU void dismiss_helpers() {
    if (has_helpers && team.is_leader()) {
      publish<Team>(message.scratch, {Grant::of(0, 0, 0), 0, 1});
    }
    has_helpers = false;
  }

  WPL_ON_GPU void leave_if_in_gate() {
    if (is_in_gate && team.is_leader()) {
      leave<Team>(&entry->receives);
    }
    is_in_gate = false;
  }

  const Team team;
  const PortHandle& port;
  const Message& message;
  PeerEntry* const entry;
  Fifo* own = nullptr;
  Fifo* remote = nullptr;
  unsigned shape = 0;

 private:
  WPL_ON_GPU void load_entry() {
    own = as_pointer<Fifo>(Team::load(reinterpret_cast<const Word*>(&entry->own)));
    remote = as_pointer<Fifo>(Team::load(reinterpret_cast<const Word*>(&entry->remote)));
    shape = static_cast<unsigned>(Team::load(&entry->shape));
  }

  unsigned helpers_ = 0;  ///< How many have checked in.
};

}  // namespace warpline::device::detail
