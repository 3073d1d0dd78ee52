// The data of a short message, which lies in its FIFO slot as LL pairs of 8 bytes each.
#pragma once

#include <warpline/detail/fifo_call.hpp>
#include <warpline/detail/send_source.hpp>

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array's members are not device functions.
namespace warpline::device::detail {

/// How many pairs a thread has in flight at once.
inline constexpr unsigned kEagerBatch = 4;

/// Returns how many of a buffer's first pairs can be accessed four bytes at a time.
WPL_ON_GPU unsigned whole_pairs(const char* data, unsigned bytes) {
  return reinterpret_cast<Word>(data) % 4 == 0 ? bytes / 8 : 0;
}

/// These two move the pairs from `first` on, which are cut short or not aligned.
template <class Team>
WPL_OUT_OF_LINE void write_rest(Team team, LlPair* to, const char* from, unsigned first,
                                unsigned bytes, Word flag) {
  const SendSource source{from, bytes};
  WPL_ROLLED
  for (Word pair = first + team.thread(); 8 * pair < bytes; pair += team.threads()) {
    Team::store_pair(to + pair, {ll_pack(flag, source.four_bytes<Team>(8 * pair)),
                                 ll_pack(flag, source.four_bytes<Team>(8 * pair + 4))});
  }
}
template <class Team>
WPL_OUT_OF_LINE bool try_read_rest(Team team, char* to, const LlPair* from, unsigned first,
                                   unsigned bytes, Word flag) {
  WPL_ROLLED
  for (unsigned at = 8 * (first + team.thread()); at < bytes; at += 8 * team.threads()) {
    LlPair pair = Team::load_pair(from + at / 8);
    WPL_ROLLED
    for (unsigned polls = 0; !pair.has(flag); pair = Team::load_pair(from + at / 8)) {
      if (++polls == kQuickPolls) {
        return false;
      }
      Team::pause();
    }
    write_up_to_four<Team>(to + at, pair.low, bytes - at);
    write_up_to_four<Team>(to + at + 4, pair.high, bytes - at > 4 ? bytes - at - 4 : 0);
  }
  return true;
}

/// It loads the first data when it is made, so that the loads overlap the wait for a ticket.
template <class Team>
class EagerWriter {
 public:
  WPL_ON_GPU EagerWriter(Team team, const char* from, unsigned bytes)
      : team_(team), from_(from), bytes_(bytes), whole_(whole_pairs(from, bytes)) {
    load(team.thread());
  }

  WPL_ON_GPU void write(LlPair* to, Word flag) {
    WPL_ROLLED
    for (unsigned first = team_.thread(); first < whole_; load(first)) {
      WPL_UNROLLED
      for (unsigned i = 0; i < kEagerBatch; ++i, first += team_.threads()) {
        if (first < whole_) {
          Team::store_pair(to + first, {ll_pack(flag, low_[i]), ll_pack(flag, high_[i])});
        }
      }
    }
    if (8 * whole_ != bytes_) {
      write_rest(team_, to, from_, whole_, bytes_, flag);
    }
  }

 private:
  WPL_ON_GPU void load(unsigned pair) {
    WPL_UNROLLED
    for (unsigned i = 0; i < kEagerBatch; ++i, pair += team_.threads()) {
      if (pair < whole_) {
        low_[i] = Team::read_four(from_ + Word{8} * pair);
        high_[i] = Team::read_four(from_ + Word{8} * pair + 4);
      }
    }
  }

  const Team team_;
  const char* const from_;
  const unsigned bytes_;
  const unsigned whole_;
  std::uint32_t low_[kEagerBatch] = {};
  std::uint32_t high_[kEagerBatch] = {};
};

/// It loads the first data when it is made, so that the loads overlap the claim of the message.
template <class Team>
class EagerReader {
 public:
  WPL_ON_GPU EagerReader(Team team, char* to, const LlPair* from, unsigned bytes)
      : team_(team),
        to_(to),
        from_(from),
        bytes_(bytes),
        whole_(whole_pairs(to, bytes)),
        next_(team.thread()) {
    load();
  }

  /// Copies this thread's part of the message. If some has not come, it returns false, and may be
  /// called again.
  WPL_ON_GPU bool try_read(Word flag) {
    unsigned polls = 0;
    WPL_ROLLED
    for (; next_ < whole_ && polls < kQuickPolls; load()) {
      bool has_all = true;
      WPL_UNROLLED
      for (unsigned i = 0; i < kEagerBatch; ++i) {
        has_all &= next_ + i * team_.threads() >= whole_ || pairs_[i].has(flag);
      }
      if (!has_all) {
        ++polls;
        Team::pause();
        continue;
      }
      WPL_UNROLLED
      for (unsigned i = 0; i < kEagerBatch; ++i, next_ += team_.threads()) {
        if (next_ < whole_) {
          Team::write_four(to_ + Word{8} * next_, ll_data32(pairs_[i].low));
          Team::write_four(to_ + Word{8} * next_ + 4, ll_data32(pairs_[i].high));
        }
      }
    }
    return next_ >= whole_ &&
           (8 * whole_ == bytes_ || try_read_rest(team_, to_, from_, whole_, bytes_, flag));
  }

 private:
  WPL_ON_GPU void load() {
    WPL_UNROLLED
    for (unsigned i = 0, pair = next_; i < kEagerBatch; ++i, pair += team_.threads()) {
      if (pair < whole_) {
        pairs_[i] = Team::load_pair(from_ + pair);
      }
    }
  }

  const Team team_;
  char* const to_;
  const LlPair* const from_;
  const unsigned bytes_;
  const unsigned whole_;
  unsigned next_;
  LlPair pairs_[kEagerBatch] = {};
};

/// Flags repeat after 2^31 laps of the ring, so a pair that is long unused would at last look new.
/// To prevent that, the tickets of one lap in 2^20 clear their slots before they use them.
template <class Team>
WPL_ON_GPU void clear_slot_if_due(Team team, LlPair* slot, Word ticket) {
  constexpr Word kLaps = Word{1} << 20;
  if (WPL_RARELY(ticket / kFifoSlots % kLaps == kLaps - 1)) {
    WPL_ROLLED
    for (unsigned pair = team.thread(); pair < kFifoEagerBytes / 8; pair += team.threads()) {
      Team::store_pair(slot + pair, {0, 0});
    }
    Team::fence_system();
    team.sync();
  }
}

}  // namespace warpline::device::detail
// NOLINTEND(modernize-avoid-c-arrays)
