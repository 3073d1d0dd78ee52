// Warpline's interface for kernels. It needs C++17, and no relocatable device code.
//
//   __global__ void ping(warpline::device::Port port, const float* data, size_t bytes) {
//     port.send(warpline::device::Block(), data, bytes, /*dest*/ 1, /*tag*/ 7);
//   }
//
// Every call is made by a team. All its threads call together with the same arguments, and all get
// the same result. The call sees what they have written, and they see what it has received. Any
// number of teams may call at once. A failure is returned, and is kept for wpl_port_status.
// With a handle that is blank, or of another WPL_DEVICE_VERSION, calls give WPL_ERR_UNSUPPORTED.
#pragma once

#include <cstddef>
#include <cstring>
#include <warpline/detail/channel.hpp>
#include <warpline/detail/message.hpp>

#ifdef __CUDACC__
#include <warpline/detail/cuda_teams.cuh>
#endif

namespace warpline::device {

using Tag = std::uint64_t;
using Slice = wpl_slice;
using Completion = wpl_device_completion;

/// A team that does one part of a large transfer. The transfer has ended when every part has.
template <class Team>
struct Part {
  Team team;
  unsigned index;
  unsigned count;
  std::uint64_t* counter = nullptr;  ///< For a signal: a word of GPU memory that starts at zero.
};

#ifdef __CUDACC__
using Thread = detail::CudaThread;
using Warp = detail::CudaWarp;       ///< All 32 lanes.
using Block = detail::CudaBlock<0>;  ///< It uses __syncthreads.

/// Every block of the grid, each for its part. They need not run at the same time, but all that is
/// to be sent must have been written before the first calls.
WPL_ON_GPU Part<Block> whole_grid(std::uint64_t* counter = nullptr) {
  return {Block(), (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x,
          gridDim.x * gridDim.y * gridDim.z, counter};
}
#endif

/// An operation in flight. It must be waited for, or tested until it has ended, exactly once.
class [[nodiscard]] Request {
 public:
  /// Its status is WPL_PENDING until a wait or a test has seen it end.
  [[nodiscard]] WPL_ON_GPU const Completion& completion() const { return state_.result; }

 private:
  friend class Port;
  friend class Window;
  friend class Channel;
  detail::DeviceRequest state_;
};

namespace detail {

template <class Team>
WPL_ON_GPU Team team_of(Team team) {
  return team;
}
template <class Team>
WPL_ON_GPU Team team_of(Part<Team> part) {
  return part.team;
}

template <class Team>
WPL_ON_GPU Share share_of(Team /*team*/) {
  return {0, 1, nullptr};
}
template <class Team>
WPL_ON_GPU Share share_of(Part<Team> part) {
  return {part.index, part.count, part.counter};
}

/// The base of Port, Window and Channel.
class Handle {
 public:
  /// Sets the timeout of operations that this copy starts later. A negative one changes nothing.
  WPL_ON_BOTH void set_timeout_us(std::int64_t timeout_us) {
    constexpr std::int64_t kLongestUs = std::int64_t{1} << 48;
    if (timeout_us >= 0) {
      port_.timeout_us = static_cast<Word>(timeout_us == 0           ? 1
                                           : timeout_us < kLongestUs ? timeout_us
                                                                     : kLongestUs);
    }
  }

 protected:
  [[nodiscard]] WPL_ON_GPU bool is_usable() const { return port_.version == WPL_DEVICE_VERSION; }

  /// Initialises the request. Returns false if it has failed already.
  template <class Team>
  WPL_ON_GPU bool try_begin(Team team, DeviceRequest& request, Verb verb, int peer, Tag tag,
                            bool is_malformed) const {
    request = make_request<Team>(verb, peer, tag, port_.timeout_us);
    if (!is_usable()) {
      request.result.status = WPL_ERR_UNSUPPORTED;
    } else if (is_malformed) {
      fail(team, port_, request, WPL_ERR_INVALID, Cause::kBadArgument);
    }
    return !has_ended(request);
  }

  PortHandle port_;
};

}  // namespace detail

/// Tagged messages and waits for words, with any rank. A buffer of more than 4 KiB must be in
/// global memory.
class Port : public detail::Handle {
 public:
  Port() = default;
  Port(const wpl_device_port& handle) { std::memcpy(&port_, handle.opaque, sizeof port_); }

  [[nodiscard]] WPL_ON_BOTH int rank() const { return port_.rank; }
  [[nodiscard]] WPL_ON_BOTH int size() const { return port_.size; }

  template <class Team>
  WPL_ON_GPU Request isend(Team team, const void* data, std::size_t bytes, int dest,
                           Tag tag = 0) const {
    return start_and_leave(team, detail::Verb::kSend, const_cast<void*>(data), bytes, dest, tag);
  }
  template <class Team>
  WPL_ON_GPU Request irecv(Team team, void* data, std::size_t bytes, int source,
                           Tag tag = 0) const {
    return start_and_leave(team, detail::Verb::kReceive, data, bytes, source, tag);
  }

  /// wait() and test() also take the requests of a Window.
  template <class Team>
  WPL_ON_GPU Completion wait(Team team, Request& request) const {
    detail::wait(team, port_, request.state_, detail::ProxyWait());
    return request.completion();
  }
  template <class Team>
  WPL_ON_GPU bool test(Team team, Request& request) const {
    detail::wait(team, port_, request.state_, detail::ProxyWait(), /*once*/ true);
    return detail::has_ended(request.state_);
  }

  template <class Team>
  WPL_ON_GPU Completion send(Team team, const void* data, std::size_t bytes, int dest,
                             Tag tag = 0) const {
    return run(*this, team, detail::Verb::kSend, const_cast<void*>(data), bytes, dest, tag);
  }
  template <class Team>
  WPL_ON_GPU Completion recv(Team team, void* data, std::size_t bytes, int source,
                             Tag tag = 0) const {
    return run(*this, team, detail::Verb::kReceive, data, bytes, source, tag);
  }

  /// Waits for a word to compare as asked, as wpl_wait_word does.
  template <class Team>
  WPL_ON_GPU Completion wait_word(Team team, const std::uint64_t* word, std::uint64_t value,
                                  int source = WPL_ANY_SOURCE,
                                  wpl_comparison comparison = WPL_WORD_AT_LEAST) const {
    const bool is_malformed = source < WPL_ANY_SOURCE || source >= size() ||
                              comparison > WPL_WORD_NOT_EQUAL || word == nullptr ||
                              reinterpret_cast<std::uint64_t>(word) % sizeof *word != 0;
    detail::DeviceRequest request;
    if (try_begin(team, request, detail::Verb::kWaitWord, source, 0, is_malformed)) {
      detail::wait(team, port_, request, detail::WordWait{word, value, comparison});
    }
    return request.result;
  }

  /// Copies one chunk of the long messages that are under way, as every wait does. Blocks that have
  /// nothing else to do can call it in a loop. Returns false if there was nothing to copy.
  template <class Team>
  WPL_ON_GPU bool help(Team team) const {
    return is_usable() && detail::try_do_job(team, port_.job_queue);
  }

  /// Returns the port's first failure, as wpl_port_status does.
  template <class Team>
  [[nodiscard]] WPL_ON_GPU wpl_status status(Team team) const {
    if (!is_usable()) {
      return WPL_ERR_UNSUPPORTED;
    }
    const detail::Word failure = team.is_leader() ? Team::load(&port_.control->failure) : 0;
    return detail::Failure::unpack(team.broadcast(failure)).status;
  }

 private:
  /// A blocking send or receive. It is long, so it is not inlined.
  template <class Team>
  static WPL_OUT_OF_LINE Completion run(Port port, Team team, detail::Verb verb, void* data,
                                        std::size_t bytes, int peer, Tag tag) {
    const detail::Message message{
        verb, peer, tag, static_cast<char*>(data), bytes, port.port_.timeout_us};
    if (port.is_usable() && detail::is_matchable(team, port.port_, message)) {
      team.sync();
      return detail::run_message_alone(team, port.port_, message);
    }
    Request request = port.start(team, verb, data, bytes, peer, tag);
    return port.wait(team, request);
  }

  template <class Team>
  WPL_ON_GPU Request start_and_leave(Team team, detail::Verb verb, void* data, std::size_t bytes,
                                     int peer, Tag tag) const {
    Request request = start(team, verb, data, bytes, peer, tag);
    detail::await_start(team, port_, request.state_);
    return request;
  }

  template <class Team>
  WPL_ON_GPU Request start(Team team, detail::Verb verb, void* data, std::size_t bytes, int peer,
                           Tag tag) const {
    Request request{};
    detail::Command command{};
    command.verb = verb;
    command.peer = peer;
    command.tag = tag;
    command.data = static_cast<char*>(data);
    command.bytes = bytes;
    command.timeout_us = port_.timeout_us;
    if (try_begin(team, request.state_, verb, peer, tag, data == nullptr && bytes != 0)) {
      detail::post(team, port_, request.state_, command);
    }
    return request;
  }
};

class Window;

/// A word that a put or a get changes once its bytes have landed.
struct Signal {
  std::uint64_t offset = 0;
  std::uint64_t value = 1;
  bool swap = false;               ///< Store the value instead of adding it.
  const Window* window = nullptr;  ///< Null for the operation's own.
};

/// Puts, gets and signals. Their team may be a Part.
class Window : public detail::Handle {
 public:
  Window() = default;
  Window(const wpl_device_window& handle) {
    std::memcpy(&port_, handle.opaque, sizeof port_);
    std::memcpy(&window_, handle.opaque + sizeof port_ / 8, sizeof window_);
  }

  /// Wait for the request of an iput() or an iget() with Port::wait().
  template <class Team>
  WPL_ON_GPU Request iput(Team team, const void* data, std::size_t bytes, int rank,
                          std::uint64_t offset) const {
    return start(team, detail::Verb::kPut, data, bytes, rank, offset, nullptr);
  }
  template <class Team>
  WPL_ON_GPU Request iput(Team team, const void* data, std::size_t bytes, int rank,
                          std::uint64_t offset, const Signal& signal) const {
    return start(team, detail::Verb::kPut, data, bytes, rank, offset, &signal);
  }
  template <class Team>
  WPL_ON_GPU Request iget(Team team, void* data, std::size_t bytes, int rank,
                          std::uint64_t offset) const {
    return start(team, detail::Verb::kGet, data, bytes, rank, offset, nullptr);
  }
  template <class Team>
  WPL_ON_GPU Request iget(Team team, void* data, std::size_t bytes, int rank, std::uint64_t offset,
                          const Signal& signal) const {
    return start(team, detail::Verb::kGet, data, bytes, rank, offset, &signal);
  }

  template <class Team>
  WPL_ON_GPU Completion put(Team team, const void* data, std::size_t bytes, int rank,
                            std::uint64_t offset) const {
    return finish(team, iput(team, data, bytes, rank, offset));
  }
  template <class Team>
  WPL_ON_GPU Completion put(Team team, const void* data, std::size_t bytes, int rank,
                            std::uint64_t offset, const Signal& signal) const {
    return finish(team, iput(team, data, bytes, rank, offset, signal));
  }
  template <class Team>
  WPL_ON_GPU Completion get(Team team, void* data, std::size_t bytes, int rank,
                            std::uint64_t offset) const {
    return finish(team, iget(team, data, bytes, rank, offset));
  }
  template <class Team>
  WPL_ON_GPU Completion get(Team team, void* data, std::size_t bytes, int rank,
                            std::uint64_t offset, const Signal& signal) const {
    return finish(team, iget(team, data, bytes, rank, offset, signal));
  }

  /// Changes the signal word without moving data, after the team's operations that have ended.
  template <class Team>
  WPL_ON_GPU Completion signal(Team team, int rank, const Signal& signal) const {
    return finish(team, start(team, detail::Verb::kSignal, nullptr, 0, rank, 0, &signal));
  }

 private:
  template <class TeamOrPart>
  WPL_ON_GPU Request start(TeamOrPart caller, detail::Verb verb, const void* data,
                           std::size_t bytes, int rank, std::uint64_t offset,
                           const Signal* signal) const {
    const auto team = detail::team_of(caller);
    const detail::Share share = detail::share_of(caller);
    Request request{};
    detail::Command command{};
    command.verb = verb;
    command.peer = rank;
    command.data = static_cast<char*>(const_cast<void*>(data));
    command.bytes = bytes;
    command.timeout_us = port_.timeout_us;
    command.window = window_.id;
    command.offset = offset;
    const Window& signalled =
        signal != nullptr && signal->window != nullptr ? *signal->window : *this;
    if (signal != nullptr) {
      command.signal_window = signalled.window_.id;
      command.signal_offset = signal->offset;
      command.value = signal->value;
      command.how = signal->swap ? WPL_ATOMIC_SWAP : WPL_ATOMIC_ADD;
    }
    const bool is_malformed = (data == nullptr && bytes != 0) || share.index >= share.count ||
                              signalled.port_.control != port_.control ||
                              (signal != nullptr && share.count > 1 && share.arrivals == nullptr);
    // A signal that goes to the proxy after a mapped access is waited for here. Kernels start any
    // number of mapped accesses before they wait, and each would otherwise keep a slot.
    if (try_begin(team, request.state_, verb, rank, 0, is_malformed) &&
        detail::start_access(team, port_, request.state_, command, window_, signalled.window_,
                             share)) {
      detail::wait(team, port_, request.state_, detail::ProxyWait());
    }
    return request;
  }

  template <class Team>
  WPL_ON_GPU Completion finish(Team team, Request request) const {
    detail::wait(detail::team_of(team), port_, request.state_, detail::ProxyWait());
    return request.completion();
  }

  detail::WindowHandle window_;
};

/// One end of a channel.
class Channel : public detail::Handle {
 public:
  Channel() = default;
  Channel(const wpl_device_channel& handle) {
    std::memcpy(&port_, handle.opaque, sizeof port_);
    std::memcpy(&channel_, handle.opaque + sizeof port_ / 8, sizeof channel_);
  }

  /// Sends or receives the channel's buffer. A sender's team may be a Part, and needs no counter.
  template <class Team>
  WPL_ON_GPU Completion fire(Team team) const {
    return run(detail::team_of(team), detail::share_of(team), {});
  }

  /// Sends what the kernel has chosen; see wpl_selection.
  template <class Team>
  WPL_ON_GPU Completion fire(Team team, const Slice* slices, std::size_t count) const {
    return run(detail::team_of(team), detail::share_of(team), {slices, count, true});
  }
  template <class Team>
  WPL_ON_GPU Completion fire(Team team, const Slice& slice) const {
    return fire(team, &slice, 1);
  }

  /// Starts a firing without waiting. Only this channel can wait for the request, or test it.
  template <class Team>
  WPL_ON_GPU Request start(Team team) const {
    return launch(team, detail::share_of(team), {}, false);
  }
  template <class Team>
  WPL_ON_GPU Request start(Team team, const Slice* slices, std::size_t count) const {
    return launch(team, detail::share_of(team), {slices, count, true}, false);
  }
  template <class Team>
  WPL_ON_GPU Completion wait(Team team, Request& request) const {
    detail::wait(team, port_, request.state_, detail::Firing{channel_, {}, detail::share_of(team)});
    return request.completion();
  }
  template <class Team>
  WPL_ON_GPU bool test(Team team, Request& request) const {
    detail::wait(team, port_, request.state_, detail::Firing{channel_, {}, detail::share_of(team)},
                 /*once*/ true);
    return detail::has_ended(request.state_);
  }

 private:
  template <class Team>
  WPL_ON_GPU Request launch(Team team, const detail::Share& share,
                            const detail::SliceSelection& selection, bool will_wait) const {
    Request request{};
    const bool sends = (channel_.flags & detail::ChannelHandle::kSends) != 0;
    const bool is_malformed = share.index >= share.count ||
                              (!sends && (selection.is_given || share.count > 1)) ||
                              (selection.slices == nullptr && selection.count != 0);
    if (try_begin(team, request.state_, detail::Verb::kFire, channel_.peer, channel_.tag,
                  is_malformed)) {
      detail::Firing{channel_, selection, share}.start(team, port_, request.state_,
                                                       port_.timeout_us, {}, will_wait);
      if (!will_wait && (channel_.flags & detail::ChannelHandle::kPaired) == 0) {
        detail::await_start(team, port_, request.state_);
      }
    }
    return request;
  }

  template <class Team>
  WPL_ON_GPU Completion run(Team team, const detail::Share& share,
                            const detail::SliceSelection& selection) const {
    const detail::FastFiring fast(channel_);
    if (__builtin_expect(
            is_usable() && !selection.is_given && share.index < share.count &&
                (share.count == 1 ? fast.try_fire(team) : fast.try_fire_share(team, share)),
            1)) {
      return {WPL_OK, channel_.peer, channel_.tag, channel_.bytes, channel_.bytes};
    }
    return run_general(*this, team, share, selection);
  }

  /// The general path. It is not inlined, so that it takes no registers from the calling kernel.
  template <class Team>
  static WPL_OUT_OF_LINE Completion run_general(Channel end, Team team, detail::Share share,
                                                detail::SliceSelection selection) {
    Request request = end.launch(team, share, selection, true);
    detail::wait(team, end.port_, request.state_, detail::Firing{end.channel_, selection, share});
    return request.completion();
  }

  detail::ChannelHandle channel_;
};

}  // namespace warpline::device
