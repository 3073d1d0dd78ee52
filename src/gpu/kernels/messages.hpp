// The kernels for launches with a message that a FIFO may carry. They are apart from those of
// ops.hpp, so that the others do not pay for their registers and code.
#pragma once

#include <warpline/detail/message.hpp>

#include "gpu/kernels/ops.hpp"

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array's members are not device functions.
namespace wpl {

/// `op` must be matchable, or a copy. A copy has the verb kGet, and its source's address as its
/// tag.
inline on_gpu::Message message_of(const DeviceOp& op, on_gpu::Scratch* scratch,
                                  on_gpu::Turn* turn) noexcept {
  const on_gpu::Command& command = op.command;
  return {command.verb,
          command.peer,
          op.is_copy() ? command.offset : command.tag,
          command.data,
          command.bytes,
          command.timeout_us,
          command.allocation,
          op.shares,
          op.first_pipe,
          scratch,
          command.chain,
          turn,
          op.completion};
}

/// Messages, any copies that have no completion, and nothing else. They travel in the arguments,
/// which saves a load from memory. Their leading blocks come first, and then the helpers of each.
template <KernelId kId, unsigned kMost>
struct MessagesInArguments {
  static constexpr KernelId kKernel = kId;
  static constexpr unsigned kMostMessages = kMost;

  void add(const DeviceOp& op, on_gpu::Scratch* scratch, on_gpu::Turn* turn) noexcept {
    has_pinned_completion |= op.has_pinned_completion;
    helpers[count] = static_cast<std::uint8_t>(op.shares - 1);
    messages[count++] = message_of(op, scratch, turn);
  }

  on_gpu::PortHandle port;
  LaunchCounter mark;
  unsigned count = 0;
  bool has_pinned_completion = false;  ///< As in a DeviceOp, for any of the messages.
  /// A helper finds its message here, since each line of the arguments that it reads costs 0.09 us.
  std::uint8_t helpers[kMost] = {};
  on_gpu::Message messages[kMost] = {};
};

/// There are two sizes, since longer arguments take the host longer to launch.
using MessageLaunch = MessagesInArguments<KernelId::kMessage, 4>;
using WideMessageLaunch = MessagesInArguments<KernelId::kWideMessage, 32>;
static_assert(sizeof(WideMessageLaunch) <= 4096, "CUDA's limit on a kernel's arguments");

/// What one block of a MessageGroupLaunch does. It fills one cache line.
struct alignas(128) GroupMember {
  on_gpu::Message message;
  bool leads;
  bool is_message;  ///< Otherwise the block runs its DeviceOp.
  bool has_pinned_completion;
};

/// A group with both phases, and a block for each op.
struct MessageGroupLaunch : GroupLaunch {
  static constexpr KernelId kKernel = KernelId::kMessageGroup;

  const GroupMember* members;
};

template <class Team>
WPL_ON_GPU void run_share(Team team, const on_gpu::PortHandle& port, const on_gpu::Message& message,
                          bool leads, const bool& has_pinned_completion) {
  await_earlier_work();
  const wpl_device_completion result = on_gpu::run_message(team, port, message, leads);
  if (message.completion != nullptr && leads && team.is_leader()) {
    write_completion<Team>(message.completion, result, false);
    if (has_pinned_completion) {
      Team::fence_system();  // The acquire is in LaunchLog::try_await.
    }
  }
  if (WPL_RARELY(!team.all(result.status == WPL_OK))) {
    hold_failure(team, port);
  }
}

template <class Team, KernelId kId, unsigned kMost>
WPL_ON_GPU void run(Team team, const MessagesInArguments<kId, kMost>& launch, BlockPlace block) {
  unsigned which = block.index;
  unsigned share = 0;
  if (which >= launch.count) {
    unsigned helper = which - launch.count;
    WPL_ROLLED
    for (which = 0; helper >= launch.helpers[which]; ++which) {
      helper -= launch.helpers[which];
    }
    share = helper + 1;
  }
  const on_gpu::Message& message = launch.messages[which];
  if (WPL_RARELY(message.verb == on_gpu::Verb::kGet)) {
    await_earlier_work();
    copy_share(team, message.data, message.tag, message.bytes, share, message.shares);
  } else {
    run_share(team, launch.port, message, share == 0, launch.has_pinned_completion);
  }
  signal_completion(team, launch.mark, block);
}

/// It is not inlined, so that the messages' code stays together.
template <class Team>
WPL_OUT_OF_LINE void run_other_op(Team team, const GroupLaunch& launch, BlockPlace block) {
  run(team, launch, block);
}

/// Copies a block's member to shared memory. Each acquire by any block of the SM empties L1, so in
/// global memory most uses of the message would be a round trip to L2.
template <class Team>
WPL_ON_GPU const GroupMember& fetch_member(Team team, const GroupMember* from) {
  union Uninitialized {
    WPL_ON_GPU Uninitialized() {}  // NOLINT(modernize-use-equals-default): that would be deleted.
    GroupMember member;
  };
  GroupMember& member = Team::template of_block<Uninitialized>().member;
  if (team.is_leader()) {
    member = Team::read(from);
  }
  team.sync();
  return member;
}

template <class Team>
WPL_ON_GPU void run(Team team, const MessageGroupLaunch& launch, BlockPlace block) {
  const GroupMember& member = fetch_member(team, &launch.members[block.index]);
  if (member.is_message) {
    run_share(team, launch.port, member.message, member.leads, member.has_pinned_completion);
    signal_completion(team, launch.mark, block);
  } else {
    run_other_op(team, launch, block);
  }
}

}  // namespace wpl
// NOLINTEND(modernize-avoid-c-arrays)
