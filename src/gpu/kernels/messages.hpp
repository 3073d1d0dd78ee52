// The kernels for launches with a message that a FIFO may carry. They are apart from those of
// ops.hpp, so that the others do not pay for their registers and code.
#pragma once

#include <warpline/detail/message.hpp>

#include "gpu/kernels/ops.hpp"

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array's members are not device functions.
namespace wpl {

/// `op` must be matchable.
inline on_gpu::Message message_of(const DeviceOp& op) noexcept {
  const on_gpu::Command& command = op.command;
  return {command.verb,       command.peer,  command.tag,
          command.data,       command.bytes, command.timeout_us,
          command.allocation, op.shares,     0,
          op.scratch,         command.chain, op.turn,
          op.completion};
}

/// A few messages and nothing else. They travel in the arguments, which saves a load from memory.
/// Their leading blocks come first, and then the helpers of each.
struct MessageLaunch {
  static constexpr KernelId kKernel = KernelId::kMessage;
  static constexpr unsigned kMostMessages = 4;

  on_gpu::PortHandle port;
  LaunchCounter mark;
  unsigned count;
  on_gpu::Message messages[kMostMessages];
};

/// What one block of a MessageGroupLaunch does. It fills one cache line.
struct alignas(128) GroupMember {
  on_gpu::Message message;
  bool leads;
  bool is_message;  ///< Otherwise the block runs its DeviceOp.
};

/// A group with both phases, and a block for each op.
struct MessageGroupLaunch : GroupLaunch {
  static constexpr KernelId kKernel = KernelId::kMessageGroup;

  const GroupMember* members;
};

template <class Team>
WPL_ON_GPU void run_share(Team team, const on_gpu::PortHandle& port, const on_gpu::Message& message,
                          bool leads) {
  await_earlier_work();
  const wpl_device_completion result = on_gpu::run_message(team, port, message, leads);
  if (message.completion != nullptr && leads && team.is_leader()) {
    write_completion<Team>(message.completion, result, false);
  }
}

template <class Team>
WPL_ON_GPU void run(Team team, const MessageLaunch& launch, BlockPlace block) {
  unsigned which = block.index;
  if (which >= launch.count) {
    unsigned helper = which - launch.count;
    WPL_ROLLED
    for (which = 0; helper >= launch.messages[which].shares - 1; ++which) {
      helper -= launch.messages[which].shares - 1;
    }
  }
  run_share(team, launch.port, launch.messages[which], block.index < launch.count);
  signal_end_of_waits(team, launch.mark, block);
}

/// It is not inlined, so that the messages' code stays together.
template <class Team>
WPL_OUT_OF_LINE void run_other_op(Team team, const GroupLaunch& launch, BlockPlace block) {
  run(team, launch, block);
}

template <class Team>
WPL_ON_GPU void run(Team team, const MessageGroupLaunch& launch, BlockPlace block) {
  const GroupMember& member = Team::read(&launch.members[block.index]);
  if (member.is_message) {
    run_share(team, launch.port, member.message, member.leads);
    signal_end_of_waits(team, launch.mark, block);
  } else {
    run_other_op(team, launch, block);
  }
}

}  // namespace wpl
// NOLINTEND(modernize-avoid-c-arrays)
