// The fast path of a mapped channel: the whole of an aligned buffer is fired, and the other end is
// ready within some microseconds. It follows the protocol of channel.hpp, whose general path can
// start the firing again wherever this one gives up.
#pragma once

#include <warpline/detail/part_flags.hpp>
#include <warpline/detail/rma.hpp>

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array's members are not device functions.
namespace warpline::device::detail {

/// Returns the flags that say which fast path an end can take. The host calls it.
inline std::uint32_t fast_path_flags(const ChannelHandle& channel) {
  const bool sends = (channel.flags & ChannelHandle::kSends) != 0;
  const bool copies = sends && channel.bytes > kPacketBytes;
  const Word all_bits = reinterpret_cast<Word>(channel.data) | channel.bytes |
                        (copies ? reinterpret_cast<Word>(channel.remote_buffer) : 0);
  if (channel.other == nullptr || all_bits % (copies ? 16 : 4) != 0 || channel.bytes == 0 ||
      channel.bytes > channel.capacity || channel.bytes >> 31 != 0) {
    return 0;
  }
  if (channel.bytes > 8) {
    return ChannelHandle::kFastPath;
  }
  return sends ? ChannelHandle::kTinySend : ChannelHandle::kTinyReceive;
}

/// Gives the sender credit and returns the firing's number, for the leader. Repeating it does no
/// harm. `is_buffer_idle` says that no running kernel has used the buffer, which saves a fence.
template <class Team>
WPL_ON_GPU Word begin_receive(const ChannelHandle& channel, bool is_buffer_idle = false) {
  const Word number = Team::load(&channel.own->fired);
  if (channel.bytes > kPacketBytes && !is_buffer_idle) {
    // Our use of the buffer must come before the sender's copy.
    fence_for<Team>((channel.flags & ChannelHandle::kSameGpu) != 0);
  }
  Team::store(&channel.other->receives_begun, number + 1);
  return number;
}

class FastFiring {
  using Half = std::uint32_t;

 public:
  /// `is_buffer_idle` is as for begin_receive().
  WPL_ON_GPU explicit FastFiring(const ChannelHandle& channel, bool is_buffer_idle = false)
      : channel_(channel), is_buffer_idle_(is_buffer_idle) {}

  /// Does what try_fire() does, for one of several teams that send a long message.
  template <class Team>
  [[nodiscard]] WPL_ON_GPU bool try_fire_share(Team team, const Share& share) const {
    if (!has(ChannelHandle::kFastPath) || !has(ChannelHandle::kSends) || bytes() <= kPacketBytes) {
      return false;
    }
    team.sync();
    const ShareRange part(share, bytes());
    return try_copy(team, static_cast<Half>(part.first), static_cast<Half>(part.end),
                    {share.index, share.count, &channel_.own->scratch.arrivals});
  }

  /// Returns true if the whole buffer was sent or received. A branch costs a lone thread 20 ns.
  template <class Team>
  [[nodiscard]] WPL_ON_GPU bool try_fire(Team team) const {
    team.sync();
    if (has(ChannelHandle::kTinySend)) {
      return team.all(!team.is_leader() || try_send_tiny<Team>());
    }
    if (has(ChannelHandle::kTinyReceive)) {
      return team.all(!team.is_leader() || try_receive_tiny<Team>());
    }
    if (!has(ChannelHandle::kFastPath)) {
      return false;
    }
    if (bytes() > kPacketBytes) {
      return has(ChannelHandle::kSends) ? try_copy(team, 0, bytes(), {0, 1, nullptr})
                                        : try_await_copy(team);
    }
    return has(ChannelHandle::kSends) ? try_send_packet(team) : try_receive_packet(team);
  }

 private:
  static constexpr unsigned kPolls = 256;

  [[nodiscard]] WPL_ON_GPU bool has(Half flag) const { return (channel_.flags & flag) != 0; }
  [[nodiscard]] WPL_ON_GPU Half bytes() const { return static_cast<Half>(channel_.bytes); }

  static WPL_ON_GPU LlPacket* packet_in(Mailbox* mailbox, Half flag) {
    return &mailbox->packets[(flag - 1) % Half{kPackets}];
  }

  // ---- Messages of 4 or 8 bytes, by the leader alone. To save a branch, 4 bytes are sent twice.

  template <class Team>
  [[nodiscard]] WPL_ON_GPU bool try_send_tiny() const {
    const Word number = Team::load(&channel_.own->fired);
    const Word begun = Team::load(&channel_.own->receives_begun);
    const Half first = Team::read_four(channel_.data);
    const Half last = Team::read_four(channel_.data + bytes() - 4);
    const Half flag = flag32_of(number);
    LlPacket* const packet = packet_in(channel_.other, flag);
    const bool may = has_credit(begun, number, 0) && !refreshes_flags(number);
    if (may) {
      Team::store(&packet->words[0], ll_pack32(flag, first));
      Team::store(&packet->words[1], ll_pack32(flag, last));
      Team::store(&packet->bytes, ll_pack32(flag, bytes()));
      Team::store(&channel_.own->fired, number + 1);
    }
    return may;
  }

  template <class Team>
  [[nodiscard]] WPL_ON_GPU bool try_receive_tiny() const {
    const Word number = Team::load(&channel_.own->fired);
    Team::store(&channel_.other->receives_begun, number + 1);
    const Half flag = flag32_of(number);
    const LlPacket* const packet = packet_in(channel_.own, flag);
    Word first = 0;
    Word last = 0;
    bool has_come = false;
    WPL_ROLLED
    for (unsigned i = 0; !has_come && i < kPolls; ++i) {
      const Word header = Team::load(&packet->bytes);
      first = Team::load(&packet->words[0]);
      last = Team::load(&packet->words[bytes() / 8]);
      has_come = ((header ^ ll_pack32(flag, bytes())) | (flag32_in(first) ^ flag) |
                  (flag32_in(last) ^ flag)) == 0;
    }
    if (has_come) {
      Team::write_four(channel_.data, ll_data32(first));
      Team::write_four(channel_.data + bytes() - 4, ll_data32(last));
      Team::store(&channel_.own->fired, number + 1);
    }
    return has_come;
  }

  // ---- Longer LL packets

  /// Polls for credit, for the leader. It leaves a firing that refreshes flags to the general path.
  template <class Team>
  WPL_ON_GPU bool try_get_credit(Word& number, Word ahead) const {
    bool has_it = false;
    WPL_ROLLED
    for (unsigned i = 0; !has_it && i < kPolls; ++i) {
      number = Team::load(&channel_.own->fired);
      has_it = Team::load(&channel_.own->receives_begun) + ahead > number;
    }
    return has_it && !refreshes_flags(number);
  }

  /// Calls use(i, load(i)) for the words of an LL packet, with several loads in flight. A thread
  /// may visit a word more than once, which saves branches.
  template <class Team, class Load, class Use>
  WPL_ON_GPU void for_each_word(Team team, Load load, Use use) const {
    constexpr unsigned kLoads = 8;
    const unsigned words = bytes() / 4;
    WPL_ROLLED
    for (unsigned at = team.thread(); at < words; at += kLoads * team.threads()) {
      unsigned places[kLoads];
      Word loaded[kLoads];
      WPL_UNROLLED
      for (unsigned k = 0; k < kLoads; ++k) {
        places[k] = at + k * team.threads() < words ? at + k * team.threads() : at;
        loaded[k] = load(places[k]);
      }
      WPL_UNROLLED
      for (unsigned k = 0; k < kLoads; ++k) {
        use(places[k], loaded[k]);
      }
    }
  }

  template <class Team>
  WPL_ON_GPU bool try_send_packet(Team team) const {
    Word number = 0;
    if (!team.all(!team.is_leader() || try_get_credit<Team>(number, kPackets - 1))) {
      return false;
    }
    const Half flag = flag32_of(team.broadcast(number));
    LlPacket* const packet = packet_in(channel_.other, flag);
    for_each_word(
        team, [&](unsigned i) { return Team::read_four(channel_.data + 4 * i); },
        [&](unsigned i, Word four) {
          Team::store(&packet->words[i], ll_pack32(flag, static_cast<Half>(four)));
        });
    if (team.is_leader()) {
      Team::store(&packet->bytes, ll_pack32(flag, bytes()));
      Team::store(&channel_.own->fired, number + 1);
    }
    team.sync();
    return true;
  }

  /// Polls the packet's header, for the leader. Returns the length in it, or 0.
  template <class Team>
  [[nodiscard]] WPL_ON_GPU Half await_length(Word number) const {
    const Half flag = flag32_of(number);
    const Word* const place = &packet_in(channel_.own, flag)->bytes;
    Word header = 0;
    unsigned polls = kPolls;
    WPL_ROLLED
    do {
      header = Team::load(place);
    } while (flag32_in(header) != flag && --polls != 0);
    return flag32_in(header) == flag ? ll_data32(header) : 0;
  }

  template <class Team>
  WPL_ON_GPU bool try_receive_packet(Team team) const {
    const Word number = team.broadcast(team.is_leader() ? begin_receive<Team>(channel_) : 0);
    if (!team.all(!team.is_leader() || await_length<Team>(number) == bytes())) {
      return false;
    }
    const Half flag = flag32_of(number);
    const LlPacket* const packet = packet_in(channel_.own, flag);
    Half staleness = 0;  // Stale words may reach the buffer, but the general path then rewrites it.
    for_each_word(
        team, [&](unsigned i) { return Team::load(&packet->words[i]); },
        [&](unsigned i, Word word) {
          staleness |= flag32_in(word) ^ flag;
          Team::write_four(channel_.data + 4 * i, ll_data32(word));
        });
    if (!team.all(staleness == 0)) {
      return false;
    }
    if (team.is_leader()) {
      Team::store(&channel_.own->fired, number + 1);
    }
    team.sync();
    return true;
  }

  // ---- Long messages, copied straight into the receiver's buffer

  template <class Team>
  WPL_ON_GPU bool try_copy(Team team, Half first, Half end, const Share& share) const {
    if (WPL_RARELY(end - first > kBytesPerProgress * team.threads())) {
      return false;  // Only the general path shows its progress.
    }
    Word number = 0;
    if (team.is_leader()) {
      mark_writing(team, channel_, true);
    }
    if (!team.copy_if(channel_.remote_buffer + first, channel_.data + first, end - first, [&] {
          return team.all(!team.is_leader() || try_get_credit<Team>(number, 0));
        })) {
      return false;
    }
    const Half flag = flag32_of(number);
    Word* const place = &packet_in(channel_.other, flag)->bytes;
    team.sync();
    if (team.is_leader() && goes_in_parts(channel_, share, number)) {
      if (end_part<Team>(channel_, share, number, false) != kEarly) {
        mark_writing(team, channel_, false);
      }
    } else if (team.is_leader() && arrive<Team>(share, false) == kLastToArrive) {
      // The acquire is in try_await_length. Among several teams, arriving has fenced for this GPU.
      if (share.count == 1 || !has(ChannelHandle::kSameGpu)) {
        fence_for<Team>(has(ChannelHandle::kSameGpu));
      }
      Team::store(place, ll_pack32(flag, bytes()));
      Team::store(&channel_.own->fired, number + 1);
      mark_writing(team, channel_, false);
    }
    team.sync();
    return true;
  }

  /// Receives a message as long as the buffer. A shorter one is left to the general path.
  template <class Team>
  WPL_ON_GPU bool try_await_copy(Team team) const {
    const Word number = team.is_leader() ? begin_receive<Team>(channel_, is_buffer_idle_) : 0;
    // Poll first for what a sender like us would store: part flags from the library's kernel, or a
    // packet from one team.
    return (is_buffer_idle_ && bytes() >= kLeastSharedBytes && try_await_parts(team, number)) ||
           team.all(!team.is_leader() || try_await_length<Team>(number)) ||
           (!is_buffer_idle_ && try_await_parts(team, number));
  }

  /// Polls for the length in a packet, for the leader. It gives up if a part flag comes instead.
  template <class Team>
  [[nodiscard]] WPL_ON_GPU bool try_await_length(Word number) const {
    const Half flag = flag32_of(number);
    const Word* const place = &packet_in(channel_.own, flag)->bytes;
    Word part_flag = 0;
    Word header = 0;
    unsigned polls = kPolls;
    WPL_ROLLED
    do {
      part_flag = Team::load(&channel_.own->part_flags[0]);
      header = Team::load_acquire(place);
    } while (part_flag == 0 && flag32_in(header) != flag && --polls != 0);
    if (header != ll_pack32(flag, bytes())) {
      return false;
    }
    end_receive<Team>(channel_, number);
    return true;
  }

  /// Polls for part flags, and gives up if a packet comes instead. Only the leader has `number`.
  template <class Team>
  WPL_ON_GPU bool try_await_parts(Team team, Word number) const {
    const Half flag = flag32_of(number);
    const Word* const place = &packet_in(channel_.own, flag)->bytes;
    WPL_ROLLED
    for (unsigned i = 0; i < kPolls; ++i) {
      const Word header = team.is_leader() ? Team::load(place) : 0;
      if (have_parts_landed(team, channel_)) {
        if (team.is_leader()) {
          end_receive<Team>(channel_, number);
        }
        team.sync();
        return true;
      }
      if (!team.all(!team.is_leader() || flag32_in(header) != flag)) {
        break;
      }
    }
    return false;
  }

  const ChannelHandle& channel_;
  bool is_buffer_idle_;
};

}  // namespace warpline::device::detail
// NOLINTEND(modernize-avoid-c-arrays)
