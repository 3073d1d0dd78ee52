// The GPU's side of the proxy's command ring. Any number of teams post, and only the Proxy reads.
//
//   1. A team takes a slot by compare-and-swap in GPU memory, and stages short data in it.
//   2. Its leader draws a ticket, writes the command, clears the answer, fences, and stores the
//      ticket and the slot's index in the ring. That one store publishes the command.
//   3. The proxy takes entries in ticket order. The ticket tells a new entry from the last lap's.
//   4. The proxy writes the results in the slot, and then releases the answer.
//   5. The team polls the answer, copies out what it received, and frees the slot.
//
// The ring has as many entries as there are slots, and a slot stays taken until it is answered. So
// an entry is never overwritten before the proxy has read it.
#pragma once

#include <warpline/detail/send_source.hpp>
#include <warpline/detail/wait_loop.hpp>

namespace warpline::device::detail {

/// Tries a few slots, for one thread. Returns one more than the index of the one it took, or 0.
template <class Team>
WPL_ON_GPU Word try_take_slot(const PortHandle& port, bool receives) {
  constexpr Word kHalf = kSlots / 2;
  constexpr unsigned kProbes = 16;
  Word probe = Team::spread();
  WPL_ROLLED
  for (unsigned i = 0; i < kProbes; ++i) {
    const Word slot = probe % kHalf + (receives ? 0 : kHalf);
    if (Team::compare_swap(&port.counters->taken[slot], 0, 1) == 0) {
      return slot + 1;
    }
    probe = Team::add(&port.counters->probes, 1);
  }
  return 0;
}

/// Waits for a slot for as long as other teams keep posting. If it gets none, it fails the request.
template <class Team>
WPL_ON_GPU bool take_slot(Team team, const PortHandle& port, DeviceRequest& request,
                          bool receives) {
  constexpr Word kStallNs = 1000 * 1000 * 1000;
  constexpr Word kGiveUp = ~Word{0};
  Word tickets = kGiveUp;
  Word give_up_ns = 0;
  for (;;) {
    Word taken = team.is_leader() ? try_take_slot<Team>(port, receives) : 0;
    if (team.is_leader() && taken == 0) {
      const Word now = Team::now_ns();
      if (const Word latest = Team::load(&port.counters->tickets); latest != tickets) {
        tickets = latest;
        give_up_ns = now + kStallNs;
      }
      const bool late = request.deadline_ns != 0 && now > request.deadline_ns;
      taken = late || now > give_up_ns ? kGiveUp : 0;
    }
    taken = team.broadcast(taken);
    if (taken == kGiveUp) {
      fail(team, port, request, WPL_ERR_RESOURCE, Cause::kNoSlot);
      return false;
    }
    if (taken != 0) {
      request.slot = static_cast<std::uint32_t>(taken - 1);
      return true;
    }
    try_do_job(team, port.job_queue);
    Team::pause();
  }
}

template <class Team>
WPL_ON_GPU void list_pieces(Team team, Slot* slot, Command& command, const SendSource& source) {
  command.flags |= Command::kListed;
  source.for_each_run<Team>([&](const char* run, Word bytes, Word /*at*/) {
    if (team.is_leader()) {
      Team::write(reinterpret_cast<wpl_piece*>(slot->payload) + command.pieces,
                  wpl_piece{const_cast<char*>(run), bytes});
    }
    ++command.pieces;
  });
}

/// Counts a tagged message that bypasses its gate, for the leader. fifo_gate.hpp says why.
template <class Team>
WPL_ON_GPU void count_detour(const PortHandle& port, Command& command) {
  if (command.is_tagged() && (command.flags & (Command::kMatchable | Command::kReturned)) == 0 &&
      port.peers != nullptr && command.peer >= WPL_ANY_SOURCE && command.peer < port.size) {
    PeerEntry& entry = port.peers[command.peer];
    Team::add(&(command.verb == Verb::kSend ? entry.sends : entry.receives).detours, 1);
    command.flags |= Command::kDetour;
  }
}

/// Posts a command to the proxy. `source` is the command's buffer, even for a receive or a get.
template <class Team>
WPL_ON_GPU void post(Team team, const PortHandle& port, DeviceRequest& request, Command command,
                     const SendSource& source) {
  const bool reads = command.verb == Verb::kSend || command.verb == Verb::kPut;
  const bool on_host = (command.flags & Command::kOnHost) != 0;
  const bool in_slot = !on_host && source.bytes <= kSlotBytes;
  if (!on_host && !in_slot && source.regions == nullptr && !Team::is_global(source.data)) {
    fail(team, port, request, WPL_ERR_INVALID, Cause::kBadArgument);
    return;
  }
  // A message of 4 or 8 bytes is loaded while the slot is being taken.
  const bool is_tiny = in_slot && reads && source.regions == nullptr && source.bytes - 1 < 8 &&
                       (reinterpret_cast<Word>(source.data) | source.bytes) % 4 == 0;
  team.sync();
  const bool loads = is_tiny && team.is_leader();
  const Word first = loads ? Team::read_four(source.data) : 0;
  const Word last = loads ? Team::read_four(source.data + source.bytes - 4) : 0;
  if (!take_slot(team, port, request, command.verb == Verb::kReceive)) {
    return;
  }
  Slot* const slot = &port.control->slots[request.slot];
  command.bytes = source.bytes;
  command.flags |= in_slot ? std::uint32_t{Command::kInSlot} : 0;
  if (loads) {
    Team::store(reinterpret_cast<Word*>(slot->payload), last << 32 | first);
  } else if (in_slot && reads && !is_tiny) {
    source.gather(team, slot->payload, 0, source.bytes);
  } else if (source.regions != nullptr) {
    list_pieces(team, slot, command, source);
  }
  request.destination = in_slot && !reads && source.bytes != 0 ? command.data : nullptr;
  team.sync();
  if (team.is_leader()) {
    count_detour<Team>(port, command);
    const Word ticket = Team::add(&port.counters->tickets, 1);
    Team::write(&slot->command, command);
    Team::store(&slot->answer, 0);
    if (request.destination != nullptr) {
      Team::store(&slot->first, 0);
      Team::store(&slot->second, 0);
    }
    Team::fence_system();  // The acquire is in the host's Proxy::take_commands.
    Team::store(&port.control->commands[ticket % kSlots], (ticket + 1) << 16 | request.slot);
  }
  // The proxy enforces the timeout, since only it can withdraw the operation.
  request.deadline_ns += request.deadline_ns != 0 ? kGraceNs : 0;
  request.needs_jobs = !in_slot || command.verb == Verb::kWaitRequest;
}

template <class Team>
WPL_ON_GPU void post(Team team, const PortHandle& port, DeviceRequest& request,
                     const Command& command) {
  post(team, port, request, command, SendSource{command.data, command.bytes});
}

/// The Work of a request that has been posted to the proxy.
struct ProxyWait {
  template <class Team>
  WPL_ON_GPU bool attempt(Team team, const PortHandle& port, DeviceRequest& request) const {
    const Slot* const slot = &port.control->slots[request.slot];
    const Word packed =
        team.broadcast(team.is_leader() ? poll_answer<Team>(slot, request.destination) : 0);
    if (packed == 0) {
      return false;
    }
    const Answer answer = Answer::unpack(packed);
    wpl_device_completion result{answer.status, answer.peer, request.result.tag, answer.bytes,
                                 answer.bytes};
    if (answer.has_details && team.is_leader()) {
      result.tag = Team::load(&slot->tag);
      result.bytes = Team::load(&slot->bytes);
      result.message_bytes = Team::load(&slot->message_bytes);
    }
    if (request.destination != nullptr && answer.bytes > 8) {
      team.copy_fresh(request.destination, slot->payload, answer.bytes);
      team.sync();
    }
    if (answer.has_details) {
      result = {result.status, result.peer, team.broadcast(result.tag),
                team.broadcast(result.bytes), team.broadcast(result.message_bytes)};
    }
    request.result = result;
    if (team.is_leader()) {
      Team::store(&port.counters->taken[request.slot], 0);
    }
    return true;
  }

  template <class Team>
  [[nodiscard]] WPL_ON_GPU Word abort_status(const PortHandle& port,
                                             const DeviceRequest& /*request*/) const {
    return Team::load(&port.control->closed);
  }

  /// The slot stays taken, since the proxy may yet write to it.
  template <class Team>
  WPL_ON_GPU void roll_back(Team /*team*/, const DeviceRequest& /*request*/,
                            wpl_status /*why*/) const {}

 private:
  /// Returns the answer or 0, for the leader. It receives up to 8 bytes in the same round trip.
  template <class Team>
  static WPL_ON_GPU Word poll_answer(const Slot* slot, char* destination) {
    const Word first = destination != nullptr ? Team::load(&slot->first) : 0;
    const Word second = destination != nullptr ? Team::load(&slot->second) : 0;
    const Word packed = Team::load(&slot->answer);
    if (packed == 0) {
      return 0;
    }
    const Word bytes = Answer::unpack(packed).bytes;
    if (destination == nullptr) {
      Team::fence_gpu();  // Other blocks may have written the buffer.
    } else if (bytes != 0 && bytes <= 8) {
      if ((first & second & Slot::kPresent) == 0) {
        return 0;
      }
      write_up_to_four<Team>(destination, first, bytes);
      write_up_to_four<Team>(destination + 4, second, bytes > 4 ? bytes - 4 : 0);
    }
    return packed;
  }
};

/// The Work of waiting until the proxy has started a command, or has answered it.
struct StartWait : ProxyWait {
  template <class Team>
  WPL_ON_GPU bool attempt(Team team, const PortHandle& port, DeviceRequest& request) const {
    const Slot* const slot = &port.control->slots[request.slot];
    return team.broadcast(team.is_leader() ? Team::load(&slot->started) | Team::load(&slot->answer)
                                           : 0) != 0;
  }
};

/// For a tagged message that the team has posted, and will not wait for now. The proxy may have to
/// take a FIFO's matching back before it can start it. That takes jobs, for which no kernel can be
/// launched while the rank is in cudaFree. So the team stays to do them.
/// This is inlined, since a call would take more of the kernel's registers.
template <class Team>
WPL_ON_GPU void await_start(Team team, const PortHandle& port, const DeviceRequest& request) {
  if (request.slot == DeviceRequest::kNoSlot || port.peers == nullptr ||
      team.broadcast(team.is_leader() ? Team::load(&port.peers[WPL_ANY_SOURCE].shape) : 0) == 0) {
    return;
  }
  DeviceRequest start = make_request<Team>(Verb::kSkip, 0, 0, 0);
  start.deadline_ns = request.deadline_ns;
  start.slot = request.slot;
  start.needs_jobs = true;
  start.reports_to_host = true;  // The operation's own wait reports any failure.
  wait(team, port, start, StartWait());
}

}  // namespace warpline::device::detail
