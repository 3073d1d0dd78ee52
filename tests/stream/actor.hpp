// The tests' kernel. It is compiled for the real GPU and for the test accelerator.
#pragma once

#include <warpline/device.cuh>

namespace suite {

struct Act {
  enum Kind {
    kCopy,      ///< From `from` to `data`, as the application's own computation.
    kSend,      ///< Block b takes the b-th `bytes` of `data`, and adds b to the tag.
    kRecv,      ///< Likewise.
    kExchange,  ///< Starts receiving into `data` and sending `from`, and tests both until they end.
    kFlood,     ///< Starts receives until one is refused, and reports their number as its bytes.
    kPut,       ///< These three are spread over the blocks.
    kGet,
    kFire,
    kSignal,
    kWaitWord,
    kFireAndTest,
    kBounce,       ///< `value` times: fires `channel`, and then `second`. Stops at a failure.
    kSleep,        ///< For `value` nanoseconds, or until `counter` is not 0, if there is one.
    kManySignals,  ///< Starts `value` puts that each add 1 to the word, and waits for none.
    kStartSend,    ///< These three start an operation, and never wait for it.
    kStartRecv,
    kStartFire,
    kStatus,
  };
  enum Team { kThread, kWarp, kBlock };

  Kind kind = kCopy;
  Team team = kBlock;
  unsigned blocks = 1;
  unsigned first_part = 0;
  unsigned parts = 0;  ///< If not 0, other launches have the parts that the blocks have not.
  char* data = nullptr;
  std::uint64_t bytes = 0;
  const char* from = nullptr;
  int peer = 0;
  std::uint64_t tag = 0;
  std::uint64_t offset = 0;
  std::uint64_t value = 0;  ///< Of a signal, if it is not 0.
  std::uint64_t signal_offset = 0;
  std::uint64_t* counter = nullptr;
  const wpl_selection* selection = nullptr;
  wpl_device_completion* out = nullptr;  ///< One for each block.
  std::uint64_t timeout_us = 20'000'000;
  warpline::device::Port port = {};
  warpline::device::Window window = {};
  warpline::device::Channel channel = {};
  warpline::device::Channel second = {};
};

template <class Team>
WPL_ON_GPU wpl_device_completion exchange(Team team, const Act& act) {
  auto receive = act.port.irecv(team, act.data, act.bytes, act.peer, act.tag);
  auto send = act.port.isend(team, act.from, act.bytes, act.peer, act.tag);
  for (bool ended = false; !ended;) {
    ended = act.port.test(team, receive);
    ended &= act.port.test(team, send);
  }
  return send.completion().status != WPL_OK ? send.completion() : receive.completion();
}

template <class Team>
WPL_ON_GPU wpl_device_completion flood(Team team, const Act& act) {
  for (std::uint64_t started = 0;; ++started) {
    wpl_device_completion latest = act.port.irecv(team, nullptr, 0, act.peer, act.tag).completion();
    if (latest.status != WPL_PENDING) {
      latest.bytes = started;
      return latest;
    }
  }
}

template <class Team>
WPL_ON_GPU wpl_device_completion play(Team team, const Act& act, unsigned block) {
  const warpline::device::Part<Team> part{team, act.first_part + block,
                                          act.parts != 0 ? act.parts : act.blocks, act.counter};
  const warpline::device::Signal signal{act.signal_offset, act.value};
  wpl_device_completion result{};
  switch (act.kind) {
    case Act::kCopy:
      team.copy(act.data, act.from, act.bytes);
      return result;
    case Act::kSend:
      return act.port.send(team, act.data + block * act.bytes, act.bytes, act.peer,
                           act.tag + block);
    case Act::kRecv:
      return act.port.recv(team, act.data + block * act.bytes, act.bytes, act.peer,
                           act.tag + block);
    case Act::kExchange:
      return exchange(team, act);
    case Act::kFlood:
      return flood(team, act);
    case Act::kPut:
      return act.value != 0
                 ? act.window.put(part, act.data, act.bytes, act.peer, act.offset, signal)
                 : act.window.put(part, act.data, act.bytes, act.peer, act.offset);
    case Act::kGet: {
      auto request = act.value != 0
                         ? act.window.iget(part, act.data, act.bytes, act.peer, act.offset, signal)
                         : act.window.iget(part, act.data, act.bytes, act.peer, act.offset);
      return act.port.wait(team, request);
    }
    case Act::kSignal:
      return act.window.signal(team, act.peer, signal);
    case Act::kWaitWord:
      return act.port.wait_word(team, reinterpret_cast<const std::uint64_t*>(act.data), act.value,
                                act.peer);
    case Act::kFire:
      return act.selection == nullptr
                 ? act.channel.fire(part)
                 : act.channel.fire(part, act.selection->slices, Team::read(&act.selection->count));
    case Act::kFireAndTest: {
      auto request = act.channel.start(team);
      while (!act.channel.test(team, request)) {
      }
      return request.completion();
    }
    case Act::kBounce:
      for (std::uint64_t i = 0; i < 2 * act.value && result.status == WPL_OK; ++i) {
        result = (i % 2 == 0 ? act.channel : act.second).fire(team);
      }
      return result;
    case Act::kSleep:
      for (const std::uint64_t start = Team::now_ns(); Team::now_ns() - start < act.value;) {
        if (act.counter != nullptr && Team::load(act.counter) != 0) {
          break;
        }
        Team::pause();
      }
      return result;
    case Act::kManySignals:
      for (std::uint64_t i = 0; i < act.value && result.status >= WPL_OK; ++i) {
        result =
            act.window.iput(part, act.data, act.bytes, act.peer, act.offset, {act.signal_offset, 1})
                .completion();
      }
      return result;
    case Act::kStartSend:
      return act.port.isend(team, act.data, act.bytes, act.peer, act.tag).completion();
    case Act::kStartRecv:
      return act.port.irecv(team, act.data, act.bytes, act.peer, act.tag).completion();
    case Act::kStartFire:
      return act.channel.start(team).completion();
    default:
      result.status = act.port.status(team);
      return result;
  }
}

template <class Team>
WPL_ON_GPU void perform(Team team, Act act, unsigned block) {
  act.port.set_timeout_us(act.timeout_us);
  act.window.set_timeout_us(act.timeout_us);
  act.channel.set_timeout_us(act.timeout_us);
  act.second.set_timeout_us(act.timeout_us);
  const wpl_device_completion result = play(team, act, block);
  // Not the leader, since every thread is to have it.
  if (act.out != nullptr && team.thread() == team.threads() - 1) {
    Team::write(act.out + block, result);
  }
}

}  // namespace suite
