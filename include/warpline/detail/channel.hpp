// A channel is a persistent send and receive, and a firing is one use of it. Between ends that map
// each other's Mailbox, firing number n is only loads and stores. Each end polls its own mailbox.
//
//   1. The receiver stores n + 1 in the sender's `receives_begun`. That is the credit.
//   2. The sender waits for has_credit(). Otherwise it could overwrite an unread packet, or a
//      buffer that the receiver still uses.
//   3. The sender stores a short message in LL packet n % kPackets. It copies a long one to the
//      receiver's buffer, fences, and then stores its length in that packet, or stores part flags.
//   4. The receiver polls for the packet or the part flags, and unpacks a short message.
//   5. Each end counts the firing in its own `fired` when its side is done.
//
// A receive that fails takes its credit back; Mailbox::writer_threads covers a sender that had seen
// it. channel_fast_path.hpp takes the same steps in fewer instructions, and channel_mlx5.hpp takes
// them by RDMA. Any other firing is a command to the proxy.
#pragma once

#include <warpline/detail/channel_fast_path.hpp>
#include <warpline/detail/channel_mlx5.hpp>
#include <warpline/detail/rma.hpp>

namespace warpline::device::detail {

WPL_ON_GPU SendSource source_of(const ChannelHandle& channel, const SliceSelection& selection,
                                Word bytes) {
  if (!selection.is_given) {
    return {channel.data, bytes};
  }
  return {nullptr,          bytes,           channel.own->buffers,
          selection.slices, selection.count, channel.buffer_count};
}

/// The Work of a firing, whether it goes between mapped ends, by a NIC, or through the proxy.
struct Firing {
  const ChannelHandle& channel;
  SliceSelection selection;
  Share share;

  /// Unless the team `will_wait` for it, a send that has no credit yet is left to the proxy.
  template <class Team>
  WPL_ON_GPU void start(Team team, const PortHandle& port, DeviceRequest& request, Word timeout_us,
                        const Chain& chain, bool will_wait) const {
    team.sync();
    Word bytes = channel.bytes;
    const Cause refusal = sends() ? measure<Team>(bytes) : Cause::kNone;
    const bool is_mapped = channel.other != nullptr;
    if (refusal != Cause::kNone && (is_mapped || chain.id == 0)) {
      fail(team, port, request, WPL_ERR_INVALID, refusal);
      return;
    }
    if (is_mapped && !sends()) {
      request.number = team.broadcast(team.is_leader() ? begin_receive<Team>(channel) : 0);
      return;
    }
    if (is_mapped ? needs_proxy_after_trying(team, request, bytes, will_wait)
                  : share.index == 0 && needs_proxy_unmapped(team, bytes, will_wait)) {
      start_by_proxy(team, port, request, timeout_us, chain, bytes, refusal);
    } else if (!is_mapped && share.index != 0) {
      succeed(request, bytes);
    }
  }

  template <class Team>
  WPL_ON_GPU bool attempt(Team team, const PortHandle& port, DeviceRequest& request) const {
    if (request.slot != DeviceRequest::kNoSlot) {
      return ProxyWait().attempt(team, port, request);
    }
    if (__builtin_expect(channel.nic != nullptr, 0)) {
      return try_by_nic(team, port, request);
    }
    if (!sends()) {
      const Word bytes = try_receive(team, request.number);
      if (bytes <= channel.bytes) {
        succeed(request, bytes);
      } else if (bytes != kNotYet) {
        fail(team, port, request, WPL_ERR_PROTOCOL, Cause::kTooLong);
      }
      return bytes != kNotYet;
    }
    const Word begun = team.is_leader() ? Team::load(&channel.own->receives_begun) : 0;
    if (team.broadcast(has_credit(begun, request.number, request.result.message_bytes)) == 0) {
      return false;
    }
    send_share(team, request, true);
    return true;
  }

  template <class Team>
  [[nodiscard]] WPL_ON_GPU Word abort_status(const PortHandle& port,
                                             const DeviceRequest& request) const {
    if (request.slot != DeviceRequest::kNoSlot) {
      return ProxyWait().abort_status<Team>(port, request);
    }
    const Word closed = Team::load(channel.abort_status);
    const Word lost = Team::load(&port.losses[channel.peer]);
    return lost != 0 ? lost : closed;
  }

  template <class Team>
  WPL_ON_GPU void roll_back(Team team, const DeviceRequest& request, wpl_status why) const {
    if (!team.is_leader() || request.slot != DeviceRequest::kNoSlot) {
      return;
    }
    if (!sends() && request.reports_to_host && why == WPL_ERR_TIMEOUT) {
      return;  // The host will launch again.
    }
    if (__builtin_expect(channel.nic != nullptr, 0)) {
      roll_back_by_nic<Team>(channel.nic);
    } else if (sends()) {
      if (end_share<Team>(request.number, true) != kEarly) {
        Team::fence_system();
        mark_writing(team, channel, false);
      }
    } else {
      Team::store(&channel.other->receives_begun, request.number);
      Team::fence_system();
    }
  }

 private:
  [[nodiscard]] WPL_ON_GPU bool sends() const {
    return (channel.flags & ChannelHandle::kSends) != 0;
  }
  [[nodiscard]] WPL_ON_GPU bool is_same_gpu() const {
    return (channel.flags & ChannelHandle::kSameGpu) != 0;
  }
  [[nodiscard]] WPL_ON_GPU bool is_in_parts(Word number) const {
    return !selection.is_given && goes_in_parts(channel, share, number);
  }

  /// Counts this team as done, for its leader.
  template <class Team>
  WPL_ON_GPU BarrierResult end_share(Word number, bool has_failed) const {
    if (!is_in_parts(number)) {
      return arrive<Team>({share.index, share.count, &channel.own->scratch.arrivals}, has_failed);
    }
    Team::fence_gpu();  // Our part comes before the copy that the last team may leave to the host.
    return end_part<Team>(channel, share, number, has_failed);
  }

  /// Checks a send, and sets `bytes` to the length of its selection, if it has one.
  template <class Team>
  WPL_ON_GPU Cause measure(Word& bytes) const {
    if (selection.is_given) {
      bytes = 0;
      const auto add = [&](const char* /*run*/, Word length, Word /*at*/) { bytes += length; };
      if (channel.max_slices == 0 || selection.count > channel.max_slices ||
          !source_of(channel, selection, ~Word{0}).template for_each_run<Team>(add)) {
        return Cause::kBadSelection;
      }
    }
    return bytes > channel.capacity ? Cause::kTooLong : Cause::kNone;
  }

  template <class Team>
  WPL_ON_GPU void start_by_proxy(Team team, const PortHandle& port, DeviceRequest& request,
                                 Word timeout_us, const Chain& chain, Word bytes,
                                 Cause refusal) const {
    const bool refused = refusal != Cause::kNone;
    request.result.status = WPL_PENDING;
    Command command{};
    command.verb = sends() ? Verb::kSend : Verb::kReceive;
    if (refused) {
      note_failure(team, port, request, WPL_ERR_INVALID, refusal);
      command.verb = Verb::kSkip;
    }
    command.peer = channel.peer;
    command.tag = channel.tag;
    command.data = channel.data;
    command.timeout_us = timeout_us;
    command.flags = (channel.flags & ChannelHandle::kOnHost) != 0 ? Command::kOnHost : 0U;
    command.flags |= (channel.flags & ChannelHandle::kPaired) != 0 ? Command::kPaired : 0U;
    command.channel = channel.id;
    command.chain = chain;
    command.value = request.number;
    post(team, port, request, command,
         refused ? SendSource{nullptr, 0} : source_of(channel, selection, bytes));
  }

  /// Starts the firing on the NIC, if the end has one. Returns true if the proxy is needed.
  template <class Team>
  [[nodiscard]] WPL_ON_GPU bool needs_proxy_unmapped(Team team, Word bytes, bool will_wait) const {
    if (channel.nic == nullptr) {
      return true;
    }
    const bool is_posted = team.is_leader() && start_by_nic<Team>(channel.nic, selection, bytes);
    return !will_wait && team.broadcast(is_posted) == 0;
  }

  template <class Team>
  WPL_ON_GPU bool try_by_nic(Team team, const PortHandle& port, DeviceRequest& request) const {
    const Word length = team.broadcast(team.is_leader() ? attempt_by_nic<Team>(channel.nic) : 0);
    if (length == kNotYet) {
      return false;
    }
    const Word bytes = ll_data(length);
    if (bytes > channel.capacity) {
      fail(team, port, request, WPL_ERR_PROTOCOL, Cause::kTooLong);
      return true;
    }
    if (!sends() && bytes <= kPacketBytes) {
      const LlPacket* const packet = &channel.own->packets[((length >> 32) - 1) % kPackets];
      team.copy_fresh(channel.data, reinterpret_cast<const char*>(packet->words), bytes);
      team.sync();
    }
    succeed(request, bytes);
    return true;
  }

  /// Sends at once if there is credit. Returns true if this team must hand the send to the proxy.
  template <class Team>
  WPL_ON_GPU bool needs_proxy_after_trying(Team team, DeviceRequest& request, Word bytes,
                                           bool will_wait) const {
    if (team.is_leader() && bytes > kPacketBytes) {
      mark_writing(team, channel, true);
    }
    // Both loads are in flight at once.
    const Word fired = team.is_leader() ? Team::load(&channel.own->fired) : 0;
    const Word begun = team.is_leader() ? Team::load(&channel.own->receives_begun) : 0;
    const Word both = team.broadcast(fired << 1 | (has_credit(begun, fired, bytes) ? 1 : 0));
    const bool may_send = both % 2 != 0;
    request.number = both >> 1;
    request.result.message_bytes = bytes;
    return (may_send || !will_wait) && send_share(team, request, may_send) && !will_wait;
  }

  /// Copies this team's part, or gives it up. Returns true in the last team if any has given up.
  template <class Team>
  WPL_ON_GPU bool send_share(Team team, DeviceRequest& request, bool may_send) const {
    const Word bytes = request.result.message_bytes;
    const SendSource source = source_of(channel, selection, bytes);
    if (may_send && bytes > kPacketBytes) {
      const ShareRange part(share, bytes);
      source.gather(team, channel.remote_buffer, part.first, part.end,
                    &channel.other->writer_threads);
      team.sync();
    }
    Word arrival = may_send ? kLastToArrive : kLastAfterFailure;
    if (share.count > 1) {
      arrival =
          team.broadcast(team.is_leader() ? end_share<Team>(request.number, !may_send) : kEarly);
    }
    if (arrival == kLastToArrive && !is_in_parts(request.number)) {
      write_packet(team, source, request.number);
    }
    if (arrival != kEarly && team.is_leader() && bytes > kPacketBytes) {
      if (arrival == kLastAfterFailure) {
        Team::fence_system();
      }
      mark_writing(team, channel, false);
    }
    succeed(request, bytes);
    return arrival == kLastAfterFailure;
  }

  template <class Team>
  WPL_ON_GPU void write_packet(Team team, const SendSource& source, Word number) const {
    LlPacket* const packet = &channel.other->packets[number % kPackets];
    const Word flag = flag_of(number);
    const bool is_short = source.bytes <= kPacketBytes;
    const Word words = is_short ? (source.bytes + 3) / 4 : 2;
    if (is_short) {
      WPL_ROLLED
      for (Word i = team.thread(); i < words; i += team.threads()) {
        Team::store(&packet->words[i], ll_pack(flag, source.four_bytes<Team>(4 * i)));
      }
    } else if (team.is_leader()) {
      fence_for<Team>(is_same_gpu());  // The acquire is in poll_packet.
      Team::store(&packet->words[0], ll_pack(flag, source.bytes & 0xffffffff));
      Team::store(&packet->words[1], ll_pack(flag, source.bytes >> 32));
    }
    WPL_ROLLED
    for (Word i = words + team.thread(); refreshes_flags(number) && i < kPacketBytes / 4;
         i += team.threads()) {
      Team::store(&packet->words[i], flag);
    }
    if (team.is_leader()) {
      Team::store(&packet->bytes,
                  ll_pack(flag, source.bytes < LlPacket::kLongLength ? source.bytes
                                                                     : LlPacket::kLongLength));
      Team::store(&channel.own->fired, number + 1);
    }
    team.sync();
  }

  /// Copies word `i` of a message of `bytes` to the buffer. Returns false if it has not come.
  template <class Team>
  [[nodiscard]] WPL_ON_GPU bool try_unpack(Word word, Word number, Word i, Word bytes) const {
    if (4 * i >= bytes) {
      return true;
    }
    if (!has_flag(word, number)) {
      return false;
    }
    write_up_to_four<Team>(channel.data + 4 * i, word, bytes - 4 * i);
    return true;
  }

  /// Loads the packet's header and first two words in one round trip, for the leader. Returns the
  /// message's length, or kNotYet.
  template <class Team>
  WPL_ON_GPU Word poll_packet(const LlPacket* packet, Word number) const {
    const Word header = Team::load(&packet->bytes);
    const Word first = Team::load(&packet->words[0]);
    const Word second = Team::load(&packet->words[1]);
    if (!has_flag(header, number)) {
      return kNotYet;
    }
    const Word bytes = ll_data(header);
    if (bytes <= kPacketBytes) {
      return bytes > channel.bytes || (try_unpack<Team>(first, number, 0, bytes) &&
                                       try_unpack<Team>(second, number, 1, bytes))
                 ? bytes
                 : kNotYet;
    }
    if (bytes == LlPacket::kLongLength && !(has_flag(first, number) && has_flag(second, number))) {
      return kNotYet;
    }
    fence_for<Team>(is_same_gpu());
    // With ll_data() here, nvcc makes a branch in place of a select.
    return bytes == LlPacket::kLongLength ? second << 32 | (first & 0xffffffff) : bytes;
  }

  /// Returns the message's length, or kNotYet. A message that is too long is not received.
  template <class Team>
  [[nodiscard]] WPL_ON_GPU Word try_receive(Team team, Word number) const {
    const LlPacket* const packet = &channel.own->packets[number % kPackets];
    const Word part_flag = team.is_leader() ? Team::load(&channel.own->part_flags[0]) : 0;
    Word bytes = team.broadcast(team.is_leader() ? poll_packet<Team>(packet, number) : 0);
    if (bytes == kNotYet && channel.bytes > kPacketBytes && !team.all(part_flag == 0) &&
        have_parts_landed(team, channel)) {
      bytes = channel.bytes;
    }
    if (bytes > channel.bytes) {
      return bytes;
    }
    if (bytes > 8 && bytes <= kPacketBytes) {
      bool whole = true;
      WPL_ROLLED
      for (Word i = 2 + team.thread(); 4 * i < bytes; i += team.threads()) {
        whole &= try_unpack<Team>(Team::load(&packet->words[i]), number, i, bytes);
      }
      if (!team.all(whole)) {
        return kNotYet;
      }
    }
    if (team.is_leader()) {
      end_receive<Team>(channel, number);
    }
    team.sync();
    return bytes;
  }
};

}  // namespace warpline::device::detail
