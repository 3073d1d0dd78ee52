// What the kernels of a collective share: their arguments, and the fallback. In a fallback one
// block posts the collective to the proxy, and does the host's copies and reductions until it is
// answered. The kernel of a HostKernel has no proxy, and only reports that it has fallen back.
#pragma once

#include <warpline/detail/proxy_commands.hpp>

#include "coll/device/peers.hpp"
#include "coll/device/reduce.hpp"

namespace wpl {

/// The kernel's arguments. With no port, it only serves the reduce queue until `tiles` are taken.
struct CollectiveLaunch {
  static constexpr KernelId kKernel = KernelId::kCollective;

  [[nodiscard]] WPL_ON_GPU on_gpu::Word deadline_ns(on_gpu::Word started_ns) const {
    return command.timeout_us != 0 ? started_ns + command.timeout_us * 1000 : 0;
  }

  on_gpu::PortHandle port;
  LaunchCounter mark;
  on_gpu::Word* fell_back;  ///< Where a HostKernel wants the FallbackReason. Otherwise null.
  WorkspacePlan plan;       ///< An LL kernel reads nothing after this, which saves it cache misses.
  on_gpu::Command command;  ///< The GPU adds its number as `offset`, and a FallbackReason as `how`.
  ReduceQueue queue;        ///< Null if the collective has no reductions.
  on_gpu::Scratch* scratch;  ///< Needed only if there are several blocks.
  on_gpu::Word tiles;
  char* poisoned;  ///< A failure fills this with all-ones bytes, which are NaN.
  on_gpu::Word poisoned_bytes;
  bool has_turn;  ///< A TurnLaunch has locked the SequenceWord for it.
};

/// Reads the SequenceWord and marks it as begun, in one round trip. Only the leader gets the word.
template <class Team>
WPL_ON_GPU on_gpu::Word fetch_sequence(Team team, const CollectiveLaunch& launch) {
  on_gpu::Word* const shared = &launch.port.counters->collective_sequence;
  return team.is_leader() ? Team::set_own_bits(shared, SequenceWord::kBegun) : 0;
}

/// Fetches the word again while another collective has the turn. Returns false at the alarm.
template <class Team>
[[nodiscard]] WPL_ON_GPU bool try_await_turn(Team team, const CollectiveLaunch& launch,
                                             SequenceWord& sequence, Alarm alarm) {
  for (; WPL_RARELY(sequence.is_locked()) && !launch.has_turn; Team::pause()) {
    if (!team.all(!team.is_leader() || !alarm.rings<Team>())) {
      return false;
    }
    sequence.word = team.broadcast(fetch_sequence(team, launch));
  }
  return true;
}

/// Comes before a block signals its end. A HostKernel takes that signal to mean that the output is
/// written, where the application's stream would wait for the kernel to exit.
template <class Team>
WPL_ON_GPU void fence_for_host(Team team, const CollectiveLaunch& launch) {
  if (WPL_RARELY(launch.fell_back != nullptr)) {
    team.sync();
    if (team.is_leader()) {
      Team::fence_system();  // The acquire is in HostKernel::has_exited.
    }
  }
}

template <class Team>
WPL_ON_GPU void poison(Team team, char* data, on_gpu::Word bytes) {
  using on_gpu::Word;
  const Word to_boundary = (Word{0} - reinterpret_cast<Word>(data)) % sizeof(Word);
  const Word head = to_boundary < bytes ? to_boundary : bytes;
  const Word words = (bytes - head) / sizeof(Word);
  WPL_ROLLED
  for (Word i = team.thread(); i < words; i += team.threads()) {
    Team::write(reinterpret_cast<Word*>(data + head) + i, ~Word{0});
  }
  WPL_ROLLED
  for (Word i = team.thread(); i < bytes - words * sizeof(Word); i += team.threads()) {
    Team::write(data + (i < head ? i : i + words * sizeof(Word)), '\xff');
  }
}

/// For the leading block. It returns the next collective's SequenceWord, with the history from the
/// proxy's answer. It is not inlined, so that it takes no registers from the rest.
template <class Team>
WPL_OUT_OF_LINE SequenceWord run_by_proxy(Team team, const CollectiveLaunch& launch,
                                          SequenceWord sequence, on_gpu::Word started_ns,
                                          FallbackReason fallback) {
  const on_gpu::Word next =
      (sequence.number() + 1) * SequenceWord::kPerNumber | (sequence.word & SequenceWord::kLocked);
  if (launch.fell_back != nullptr) {
    if (team.is_leader()) {
      Team::store(launch.fell_back, fallback);
    }
    return {next};
  }
  on_gpu::Command command = launch.command;
  command.offset = sequence.number();
  command.how = fallback;
  command.waited_us = (Team::now_ns() - started_ns) / 1000;
  on_gpu::DeviceRequest request =
      on_gpu::make_request<Team>(command.verb, command.peer, command.tag, 0);
  request.deadline_ns = launch.deadline_ns(started_ns);
  on_gpu::post(team, launch.port, request, command);
  for (; !on_gpu::has_ended(request); Team::pause()) {
    if (launch.queue.control == nullptr || !try_reduce(team, launch.queue)) {
      on_gpu::wait(team, launch.port, request, on_gpu::ProxyWait(), /*once*/ true);
    }
  }
  if (request.result.status != WPL_OK) {
    poison(team, launch.poisoned, launch.poisoned_bytes);
    hold_failure(team, launch.port);
  }
  return {next | request.result.tag % (SequenceWord::kOutOfStep + 1)
                     << SequenceWord::kHistoryShift};
}

}  // namespace wpl
