// The data of a long message, which goes in chunks through the pipes that its receive has taken.
//
// The chunks are dealt to the pipes in turn, and a pipe has room for two. The sender copies a chunk
// in, fences, and stores the pipe's round in the receiver's `filled`. The receiver copies it out,
// and stores the round in the sender's `drained` if the sender will need the room. Both flags hold
// the ticket, so those of the pipe's earlier messages mean nothing.
//
// Each side deals the pipes to however many blocks it has. Every block takes its chunks in the
// order of the message, so the first chunk that has not arrived always has both its blocks.
#pragma once

#include <warpline/detail/copy_loop.hpp>
#include <warpline/detail/fifo_call.hpp>

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array's members are not device functions.
namespace warpline::device::detail {

/// A message of a few chunks is quicker in twice as many halves.
WPL_ON_BOTH unsigned chunk_bytes_for(Word bytes) {
  return bytes <= 4 * kChunkBytes ? kChunkBytes / 2 : kChunkBytes;
}

/// Returns how many chunks a long message has, or `most` if that is fewer.
WPL_ON_BOTH unsigned count_chunks(Word bytes, unsigned most) {
  const Word chunks =
      (bytes <= 4 * kChunkBytes ? (bytes - 1) / (kChunkBytes / 2) : (bytes - 1) / kChunkBytes) + 1;
  return chunks < most ? static_cast<unsigned>(chunks) : most;
}

WPL_ON_GPU Word pipe_bits(unsigned first, unsigned count) {
  return count == 0 ? 0 : ~Word{0} >> (kMostPipes - count) << first;
}

/// Returns the pipes that a receive with so many blocks should ask for, of the pair's `pipes`. Few
/// blocks take several each, so that ranks which take turns on a GPU move enough in a turn.
WPL_ON_GPU Grant wanted_pipes(Word ticket, Word bytes, unsigned blocks, unsigned first,
                              unsigned pipes) {
  constexpr unsigned kEnough = 16;
  const unsigned chunks = count_chunks(bytes, pipes);
  unsigned count = chunks < blocks ? chunks : blocks;
  while (count < kEnough && 4 * count <= chunks) {
    count *= 2;
  }
  return Grant::of(ticket, first + count <= pipes ? first : pipes - count, count);
}

/// Takes the longest range of free pipes, up to the number `wanted`, for a thread that holds those
/// of `held` already. Returns a Grant, or 0 if none has come free for a while.
template <class Team>
WPL_OUT_OF_LINE Word take_any_pipes(Fifo* fifo, unsigned pipes, Grant wanted, Word held) {
  const Word all = pipe_bits(0, pipes);
  WPL_ROLLED
  for (unsigned i = 0;
       i < kQuickPolls && (held |= all & ~Team::set_own_bits(&fifo->pipes_taken, all)) == 0; ++i) {
    Team::pause();
  }
  unsigned first = 0;
  unsigned count = 0;
  WPL_ROLLED
  for (unsigned pipe = 0, length = 0; pipe < pipes && count < wanted.pipes(); ++pipe) {
    length = (held >> pipe) % 2 != 0 ? length + 1 : 0;
    first = length > count ? pipe + 1 - length : first;
    count = length > count ? length : count;
  }
  Team::clear_own_bits(&fifo->pipes_taken, held & ~pipe_bits(first, count));
  return count != 0 ? Grant::of(wanted.ticket(), first, count).word : 0;
}

/// The start of a chunk, in the team's registers. It is as much as the team can load at once, and
/// nothing if the user's buffer is not aligned.
template <class Team>
class HeldBytes {
 public:
  template <CacheHint kHint>
  WPL_ON_GPU void load(Team team, const char* from, unsigned length, const char* users) {
    const unsigned most = reinterpret_cast<Word>(users) % 16 == 0 ? kUnits * team.threads() : 0;
    count_ = length / 16 < most ? length / 16 : most;
    batch(team).template load<kHint>(units_, reinterpret_cast<const Pack16*>(from));
  }

  /// Returns how many bytes it has stored.
  WPL_ON_GPU unsigned store(Team team, char* to) const {
    batch(team).template store<CacheHint::kNone>(reinterpret_cast<Pack16*>(to), units_);
    return 16 * count_;
  }

 private:
  static constexpr unsigned kUnits = Team::kHeldUnits;

  [[nodiscard]] WPL_ON_GPU Batch<kUnits, unsigned, Team> batch(Team team) const {
    return {team.thread(), team.threads(), count_};
  }

  Pack16 units_[kUnits] = {};
  unsigned count_ = 0;
};

/// One block's part of a long message, on either side.
template <class Team>
class PipeTransfer {
 public:
  WPL_ON_GPU explicit PipeTransfer(FifoCall<Team>& call) : call_(call), team_(call.team) {}

  /// Each chunk is loaded before the wait that precedes it, and before the last one's fence.
  WPL_ON_GPU void send() {
    const char* const data = call_.message.data;
    HeldBytes<Team> held;
    check_in();
    call_.plan.bytes = call_.message.bytes;
    locate();
    held.template load<CacheHint::kNone>(team_, data + at_, length(), data);
    Helper<Team> helper = await_plan();
    WPL_ROLLED
    while (has_chunk() &&
           (call_.round < 2 || has_come(call_.own->drained[pipe()], call_.round - 2))) {
      char* const to = chunk_in(call_.remote);
      if (const unsigned done = held.store(team_, to); WPL_RARELY(done != length())) {
        copy_rest<CacheHint::kNone>(to + done, data + at_ + done, length() - done);
      }
      Word* const filled = &call_.remote->filled[pipe()].word;
      const Word flag = flag_for(call_.round);
      advance();
      held.template load<CacheHint::kNone>(team_, data + at_, length(), data);
      team_.sync();
      if (team_.is_leader()) {
        fence_for<Team>(call_.is_same_gpu());  // The acquire is in the receiver's has_come().
        Team::store(filled, flag);
      }
    }
    helper.finish();
    call_.phase = has_chunk() ? Phase::kCopy : Phase::kDone;
  }

  WPL_ON_GPU void receive() {
    check_in();
    Helper<Team> helper = await_plan();
    WPL_ROLLED
    for (locate(); has_chunk() && has_come(call_.own->filled[pipe()], call_.round); advance()) {
      char* const to = call_.message.data + at_;
      const char* const from = chunk_in(call_.own);
      HeldBytes<Team> held;
      held.template load<CacheHint::kFresh>(team_, from, length(), to);
      call_.leave_if_in_gate();  // The sender has begun, and can no longer withdraw.
      if (const unsigned done = held.store(team_, to); WPL_RARELY(done != length())) {
        copy_rest<CacheHint::kFresh>(to + done, from + done, length() - done);
      }
      team_.sync();
      const Word round_bytes = Word{chunk_bytes_for(call_.plan.bytes)} * call_.plan.grant.pipes();
      if (team_.is_leader() && at_ + 2 * round_bytes < call_.plan.bytes) {
        Team::store(&call_.remote->drained[pipe()].word, flag_for(call_.round));
      }
    }
    helper.finish();
    if (!has_chunk()) {
      give_back();
      call_.phase = Phase::kDone;
    }
  }

  /// Frees the pipes of this block of a receive.
  WPL_ON_GPU void give_back() const {
    const Grant grant = call_.plan.grant;
    Word bits = 0;
    WPL_ROLLED
    for (unsigned lane = call_.share; lane < grant.pipes(); lane += call_.plan.blocks) {
      bits |= Word{1} << grant.pipe(lane);
    }
    if (bits != 0 && team_.is_leader()) {
      Team::clear_own_bits(&call_.own->pipes_taken, bits);
    }
  }

  /// For a receive's leader: whether the sender has withdrawn the message.
  [[nodiscard]] WPL_ON_GPU bool is_withdrawn() const {
    const Word ticket = call_.plan.grant.ticket();
    return call_.share == 0
               ? Team::load(&call_.own->withdrawn[ticket % kFifoSlots]) == ticket + 1
               : Team::load(&call_.own->filled[pipe()].word) == (flag_for(0) | kNoRound);
  }

  /// The leading block tells its helpers of a withdrawal. They cannot look for that themselves,
  /// since the slot may be in use again by the time that they run.
  WPL_ON_GPU void stop_helpers() const {
    const Grant grant = call_.plan.grant;
    WPL_ROLLED
    for (unsigned lane = 1; team_.is_leader() && lane < grant.pipes() && lane < call_.plan.blocks;
         ++lane) {
      Team::store(&call_.own->filled[grant.pipe(lane)].word, flag_for(0) | kNoRound);
    }
  }

 private:
  static constexpr Word kNoRound = 0x8000;

  /// It is inlined, since a call would need its registers on top of the transfer's.
  template <CacheHint kHint>
  WPL_ON_GPU void copy_rest(char* to, const char* from, unsigned bytes) const {
    const CopyLoop<4, unsigned, kHint, CacheHint::kNone, Team> loop{
        {team_.thread(), team_.threads()}};
    loop.template copy<Edges::kLooped>(to, from, bytes);
  }

  WPL_ON_GPU void check_in() {
    if (call_.phase == Phase::kPlan) {
      call_.lane = call_.share =
          Helper<Team>(call_.message.scratch, call_.message.shares).check_in(team_);
    }
  }

  WPL_ON_GPU Helper<Team> await_plan() {
    Helper<Team> helper(call_.message.scratch, call_.message.shares);
    if (call_.phase == Phase::kPlan) {
      call_.plan = helper.await_plan(team_, call_.share);
      call_.phase = Phase::kCopy;
    }
    if (call_.plan.grant.pipes() != 0) {
      call_.load_entry_if_missing();
    }
    return helper;
  }

  /// Before a helper has its plan, its round is 0.
  WPL_ON_GPU void locate() {
    at_ = (Word{call_.round} * call_.plan.grant.pipes() + call_.lane) *
          chunk_bytes_for(call_.plan.bytes);
  }

  WPL_ON_GPU void advance() {
    call_.lane += call_.plan.blocks;
    if (call_.lane >= call_.plan.grant.pipes()) {
      call_.lane = call_.share;
      ++call_.round;
    }
    locate();
  }

  [[nodiscard]] WPL_ON_GPU bool has_chunk() const {
    return call_.lane < call_.plan.grant.pipes() && at_ < call_.plan.bytes;
  }

  /// Whether the other side has done this round. It is never more than one round further.
  [[nodiscard]] WPL_ON_GPU bool has_come(const PipeFlag& flag, unsigned round) const {
    bool has = !team_.is_leader();
    WPL_ROLLED
    for (unsigned i = 0; !has && i < kQuickPolls; ++i) {
      const Word word = Team::load_acquire(&flag.word);
      has = word == flag_for(round) || word == flag_for(round + 1);
      if (!has) {
        Team::pause();
      }
    }
    return team_.all(has);
  }

  [[nodiscard]] WPL_ON_GPU Word flag_for(unsigned round) const {
    return call_.plan.grant.word >> 16 << 16 | round % kNoRound;
  }
  [[nodiscard]] WPL_ON_GPU unsigned pipe() const { return call_.plan.grant.pipe(call_.lane); }

  /// The length of the chunk at `at_`, which is 0 past the end.
  [[nodiscard]] WPL_ON_GPU unsigned length() const {
    const Word rest = at_ < call_.plan.bytes ? call_.plan.bytes - at_ : 0;
    const unsigned whole = chunk_bytes_for(call_.plan.bytes);
    return rest < whole ? static_cast<unsigned>(rest) : whole;
  }
  [[nodiscard]] WPL_ON_GPU char* chunk_in(Fifo* fifo) const {
    return reinterpret_cast<char*>(fifo + 1) + Word{2 * pipe() + call_.round % 2} * kChunkBytes;
  }

  FifoCall<Team>& call_;
  const Team team_;
  Word at_ = 0;  ///< Where the block's next chunk begins in the message.
};

template <class Team>
WPL_ON_GPU void copy_out(FifoCall<Team>& call) {
  PipeTransfer<Team>(call).send();
}
template <class Team>
WPL_ON_GPU void copy_in(FifoCall<Team>& call) {
  PipeTransfer<Team>(call).receive();
}

}  // namespace warpline::device::detail
// NOLINTEND(modernize-avoid-c-arrays)
