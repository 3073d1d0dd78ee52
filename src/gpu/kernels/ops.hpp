// The kernels that run one operation, or a group of them, on a stream. Each block is one Team.
#pragma once

#include <warpline/detail/channel.hpp>

#include "accel/kernel.hpp"

namespace wpl {

/// An operation, or one block's share of it.
struct DeviceOp {
  [[nodiscard]] WPL_ON_BOTH bool is_matchable() const {
    return (command.flags & on_gpu::Command::kMatchable) != 0;
  }

  /// A copy is a get from no window, whose `offset` is the address of its source.
  [[nodiscard]] WPL_ON_BOTH bool is_copy() const {
    return command.verb == on_gpu::Verb::kGet && command.window == 0;
  }

  /// Whether it is a send or a receive in the user's message space.
  [[nodiscard]] WPL_ON_BOTH bool is_tagged() const {
    return command.verb == on_gpu::Verb::kFire
               ? (channel.flags & on_gpu::ChannelHandle::kPaired) == 0
               : command.is_tagged();
  }

  on_gpu::Command command;
  on_gpu::WindowHandle window;
  on_gpu::WindowHandle signalled;
  on_gpu::ChannelHandle channel;
  const wpl_selection* selection;
  wpl_device_completion* completion;
  on_gpu::Scratch* scratch;  ///< Needed only if there are several shares.
  std::uint32_t turn;        ///< The index of a matchable message's Turn in its launch.
  std::uint32_t first_pipe;  ///< As in a Message.
  std::uint32_t share;
  std::uint32_t shares;
  bool reports_to_host;    ///< The host fired the channel, and polls `completion`.
  bool is_self_contained;  ///< It is not expected to need the progress thread.
  /// The host may read or free such a completion as soon as it sees the launch's mark.
  bool has_pinned_completion;
};

/// The proxy leaves a listed command's result here, in pinned memory. The `data` of the list's own
/// command has `pieces` of these.
struct ListedResult {
  wpl_device_completion* completion;
  wpl_device_completion result;
};

/// The arguments of the kernel that starts one operation and waits for it. Each block has a share.
struct OpLaunch {
  static constexpr KernelId kKernel = KernelId::kOp;

  on_gpu::PortHandle port;
  LaunchCounter mark;
  DeviceOp op;
};

/// The arguments of a group's kernel. In a launch that waits, block b has ops b, b + blocks and so
/// on. `ops` and `requests` are in GPU memory.
struct GroupLaunch {
  static constexpr KernelId kKernel = KernelId::kGroup;

  on_gpu::PortHandle port;
  LaunchCounter mark;
  const DeviceOp* ops;
  on_gpu::DeviceRequest* requests;
  std::uint32_t count;
  std::uint32_t phases;
};

template <class Team>
WPL_ON_GPU void write_completion(wpl_device_completion* to, const wpl_device_completion& result,
                                 bool is_polled_by_host) {
  auto* const words = reinterpret_cast<on_gpu::Word*>(to);
  Team::store(words + 1, result.tag);
  Team::store(words + 2, result.bytes);
  Team::store(words + 3, result.message_bytes);
  if (is_polled_by_host) {
    Team::fence_system();  // The acquire is in HostFiring::poll.
  }
  Team::store(words, on_gpu::Word{static_cast<std::uint32_t>(result.peer)} << 32 |
                         static_cast<std::uint32_t>(result.status));
}

/// Writes the completions of a list's commands. A list that has itself failed fails them all.
template <class Team>
WPL_OUT_OF_LINE void report_list(Team team, const on_gpu::Command& list, wpl_status status) {
  if (team.is_leader()) {
    Team::fence_system();  // The release is in the host's Proxy::answer.
  }
  team.sync();
  WPL_ROLLED
  for (on_gpu::Word i = team.thread(); i < list.pieces; i += team.threads()) {
    const auto* const words =
        reinterpret_cast<const on_gpu::Word*>(list.data + i * sizeof(ListedResult));
    const on_gpu::Word head = Team::load(words + 1);
    const auto peer = static_cast<std::int32_t>(head >> 32);
    const wpl_device_completion result =
        status == WPL_OK
            ? wpl_device_completion{static_cast<wpl_status>(head), peer, Team::load(words + 2),
                                    Team::load(words + 3), Team::load(words + 4)}
            : wpl_device_completion{status, peer, Team::load(words + 2), 0, 0};
    write_completion<Team>(on_gpu::as_pointer<wpl_device_completion>(Team::load(words)), result,
                           false);
  }
  Team::fence_system();  // The completions may be pinned. The acquire is in LaunchLog::try_await.
  team.sync();
}

/// Does one block's share of a copy. It is not inlined, so that it takes no registers from the
/// rest.
template <class Team>
WPL_OUT_OF_LINE void copy_share(Team team, char* to, on_gpu::Word from, on_gpu::Word bytes,
                                std::uint32_t share, std::uint32_t shares) {
  const on_gpu::ShareRange part({share, shares, nullptr}, bytes);
  const char* const source = on_gpu::as_pointer<const char>(from);
  if (source != to && part.first != part.end) {
    team.copy(to + part.first, source + part.first, part.end - part.first);
  }
  team.sync();
}

/// The Work of any DeviceOp. See wait_loop.hpp.
struct DeviceOpWork {
  const DeviceOp& op;
  on_gpu::Share share;

  WPL_ON_GPU DeviceOpWork(const DeviceOp& of, std::uint32_t index)
      : op(of), share{index, of.shares, of.shares > 1 ? &of.scratch->arrivals : nullptr} {}

  template <class Team>
  [[nodiscard]] WPL_ON_GPU on_gpu::DeviceRequest start(Team team, const on_gpu::PortHandle& port,
                                                       bool will_wait) const {
    const on_gpu::Command& command = op.command;
    on_gpu::DeviceRequest request =
        on_gpu::make_request<Team>(command.verb, command.peer, command.tag, command.timeout_us);
    request.reports_to_host = op.reports_to_host;
    if (fires()) {
      firing<Team>().start(team, port, request, command.timeout_us, command.chain, will_wait);
    } else if (command.window != 0 || command.signal_window != 0) {
      on_gpu::start_access(team, port, request, command, op.window, op.signalled, share);
    } else if (op.is_copy()) {
      copy_share(team, command.data, command.offset, command.bytes, share.index, share.count);
      on_gpu::succeed(request, command.bytes);
    } else if (!waits_for_word()) {
      on_gpu::post(team, port, request, command);
    }
    return request;
  }

  template <class Team>
  WPL_ON_GPU bool attempt(Team team, const on_gpu::PortHandle& port,
                          on_gpu::DeviceRequest& request) const {
    if (request.slot != on_gpu::DeviceRequest::kNoSlot) {
      return on_gpu::ProxyWait().attempt(team, port, request);
    }
    return fires() ? firing<Team>().attempt(team, port, request)
                   : word().attempt(team, port, request);
  }

  template <class Team>
  [[nodiscard]] WPL_ON_GPU on_gpu::Word abort_status(const on_gpu::PortHandle& port,
                                                     const on_gpu::DeviceRequest& request) const {
    if (request.slot != on_gpu::DeviceRequest::kNoSlot) {
      return on_gpu::ProxyWait().abort_status<Team>(port, request);
    }
    return fires() ? firing<Team>().template abort_status<Team>(port, request)
                   : word().abort_status<Team>(port, request);
  }

  template <class Team>
  WPL_ON_GPU void roll_back(Team team, const on_gpu::DeviceRequest& request, wpl_status why) const {
    if (fires()) {
      firing<Team>().roll_back(team, request, why);
    }
  }

  /// The last share to end writes the completion, with any other's failure.
  template <class Team>
  WPL_ON_GPU void report(Team team, wpl_device_completion result) const {
    if (op.completion != nullptr && team.is_leader() &&
        (op.shares <= 1 || try_combine<Team>(result))) {
      write_completion<Team>(op.completion, result, op.reports_to_host);
      if (op.has_pinned_completion) {
        Team::fence_system();  // The acquire is in LaunchLog::try_await.
      }
    }
  }

 private:
  [[nodiscard]] WPL_ON_GPU bool fires() const { return op.command.verb == on_gpu::Verb::kFire; }
  [[nodiscard]] WPL_ON_GPU bool waits_for_word() const {
    return op.command.verb == on_gpu::Verb::kWaitWord;
  }

  template <class Team>
  [[nodiscard]] WPL_ON_GPU on_gpu::Firing firing() const {
    on_gpu::SliceSelection selection;
    if (op.selection != nullptr) {
      selection = {op.selection->slices, Team::read(&op.selection->count), true};
    }
    return {op.channel, selection, share};
  }

  [[nodiscard]] WPL_ON_GPU on_gpu::WordWait word() const {
    return {reinterpret_cast<const on_gpu::Word*>(op.command.data), op.command.value,
            op.command.how};
  }

  template <class Team>
  WPL_ON_GPU bool try_combine(wpl_device_completion& result) const {
    if (result.status != WPL_OK) {
      Team::store(&op.scratch->abort_status, on_gpu::as_abort_status(result.status));
    }
    if (on_gpu::arrive<Team>({share.index, share.count, &op.scratch->reports}, false) ==
        on_gpu::kEarly) {
      return false;
    }
    if (const on_gpu::Word abort_status = Team::swap(&op.scratch->abort_status, 0);
        abort_status != 0) {
      result = {on_gpu::status_of(abort_status), result.peer, result.tag, 0, 0};
    }
    return true;
  }
};

/// The fast path of a firing, for a block that has no other op. It copies what it needs of the op
/// in one round trip. Loaded where they are used, the members would cost 0.8 us more.
class FastOp {
 public:
  WPL_ON_GPU FastOp(const DeviceOp& op, std::uint32_t share)
      : op_(op),
        end_(op.channel),
        share_{share, op.shares, nullptr},
        is_whole_(op.selection == nullptr),
        reports_(op.completion != nullptr) {}

  /// Does the whole firing and reports it, or returns false.
  template <class Team>
  [[nodiscard]] WPL_ON_GPU bool try_all(Team team) const {
    const on_gpu::FastFiring fast(end_, /*is_buffer_idle*/ true);
    if (!is_whole_ ||
        !(share_.count == 1 ? fast.try_fire(team) : fast.try_fire_share(team, share_))) {
      return false;
    }
    if (reports_) {
      DeviceOpWork(op_, share_.index)
          .report(team, {WPL_OK, end_.peer, end_.tag, end_.bytes, end_.bytes});
    }
    return true;
  }

 private:
  const DeviceOp& op_;
  const on_gpu::ChannelHandle end_;
  const on_gpu::Share share_;
  const bool is_whole_;
  const bool reports_;
};

/// Whether the request calls for hold_failure(). A firing of the host's fails to the host instead.
WPL_ON_GPU bool holds_stream(const on_gpu::DeviceRequest& ended) {
  const bool has_failed_member = ended.verb == on_gpu::Verb::kList && ended.result.bytes != 0;
  return (ended.result.status != WPL_OK || has_failed_member) && !ended.reports_to_host;
}

template <class Team>
WPL_ON_GPU void run(Team team, const OpLaunch& launch, BlockPlace block) {
  await_earlier_work();
  if (!FastOp(launch.op, block.index).try_all(team)) {
    const DeviceOpWork work(launch.op, block.index);
    on_gpu::DeviceRequest request = work.start(team, launch.port, true);
    on_gpu::wait(team, launch.port, request, work);
    work.report(team, request.result);
    if (WPL_RARELY(holds_stream(request))) {
      hold_failure(team, launch.port);
    }
  }
  signal_completion(team, launch.mark, block);
}

template <class Team>
WPL_ON_GPU void save(Team team, on_gpu::DeviceRequest* place,
                     const on_gpu::DeviceRequest& request) {
  team.sync();
  if (team.is_leader()) {
    Team::write(place, request);
  }
  team.sync();
}

// A block with several ops tests each in turn, and never waits for one. So their order cannot
// deadlock. An op that has been reported is marked kSkip.
template <class Team>
WPL_ON_GPU void run_ops(Team team, const GroupLaunch& launch, BlockPlace block, bool has_one) {
  const bool waits = (launch.phases & WPL_GROUP_WAIT) != 0;
  bool starts = (launch.phases & WPL_GROUP_START) != 0;
  // A block that only starts has adjacent ops, so that it waits for no block that begins after it.
  const unsigned first = waits ? block.index : block.index * launch.count / block.count;
  const unsigned end = waits ? launch.count : (block.index + 1) * launch.count / block.count;
  bool has_failed = false;
  for (bool again = true; again; starts = false) {
    again = false;
    for (unsigned i = first; i < end; i += waits ? block.count : 1) {
      const DeviceOp& op = Team::read(&launch.ops[i]);
      const DeviceOpWork work(op, op.share);
      on_gpu::DeviceRequest request =
          starts ? work.start(team, launch.port, waits) : Team::read(&launch.requests[i]);
      if (waits && (has_one || !starts) && request.verb != on_gpu::Verb::kSkip) {
        on_gpu::wait(team, launch.port, request, work, /*once*/ !has_one);
        if (on_gpu::has_ended(request)) {
          work.report(team, request.result);
          if (WPL_RARELY(request.verb == on_gpu::Verb::kList)) {
            report_list(team, op.command, request.result.status);
          }
          has_failed |= holds_stream(request);
          request.verb = on_gpu::Verb::kSkip;
        }
      }
      if (!waits || !has_one) {
        save(team, &launch.requests[i], request);
      }
      again |= waits && request.verb != on_gpu::Verb::kSkip;
    }
    Team::pause();
  }
  if (WPL_RARELY(has_failed)) {
    hold_failure(team, launch.port);
  }
  // All are posted first, since the proxy starts those of a chain in their order.
  WPL_ROLLED
  for (unsigned i = first; !waits && i < end; ++i) {
    if (Team::read(&launch.ops[i]).is_tagged()) {
      on_gpu::await_start(team, launch.port, Team::read(&launch.requests[i]));
    }
  }
}

template <class Team>
WPL_ON_GPU void run(Team team, const GroupLaunch& launch, BlockPlace block) {
  const DeviceOp& first = Team::read(&launch.ops[block.index]);
  const FastOp fast(first, first.share);
  await_earlier_work();
  const bool has_one = block.index + block.count >= launch.count;
  if (!has_one || launch.phases != (WPL_GROUP_START | WPL_GROUP_WAIT) || !fast.try_all(team)) {
    run_ops(team, launch, block, has_one);
  }
  signal_completion(team, launch.mark, block);
}

}  // namespace wpl
