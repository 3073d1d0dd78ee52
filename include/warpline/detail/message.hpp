// A tagged message between two GPUs of one machine, which they match and copy with no CPU.
//
// Each direction of a pair has a ring of slots in the receiver's memory, so no user's buffer is
// mapped. A send draws a ticket at its gate (fifo_gate.hpp), waits until the ticket's slot is free,
// and stores an envelope there. A receive claims the first envelope with its tag (fifo_match.hpp).
//
//   short   envelope, data ->                    The receive frees the slot. See fifo_eager.hpp.
//   long    envelope ->  <- clear to send  chunks ->   The send frees it. See fifo_pipes.hpp.
//
// The sender alone decides whether a long message goes: it either takes the clear-to-send, or
// stores `withdrawn`. A receive that finds its message withdrawn gives up its claim.
//
// The FIFO handles only what goes well. At a deadline, a truncation, a lost peer, a ring that stays
// full or a gate that has closed, the operation returns to the proxy with its ticket. The host then
// takes the direction back, with all that the ring holds, and treats it as any other message.
//
// A message that begins before its pair is in the peer table stays with the proxy to its end, since
// compute-sanitizer kills a kernel that touches memory which was mapped after the kernel started.
#pragma once

#include <warpline/detail/fifo_wait.hpp>

namespace warpline::device::detail {

/// Whether a kernel's message may go to run_message(). A long one needs enough threads to copy it.
template <class Team>
WPL_ON_GPU bool is_matchable(Team team, const PortHandle& port, const Message& message) {
  constexpr unsigned kEnoughThreads = 128;
  constexpr Word kBytesPerThread = 512;
  return port.peers != nullptr && message.peer >= 0 && message.peer < port.size &&
         message.peer != port.rank && message.tag != WPL_ANY_TAG &&
         (message.data != nullptr || message.bytes == 0) &&
         (message.bytes <= kSlotBytes || Team::is_global(message.data)) &&
         (team.threads() >= kEnoughThreads || message.bytes <= team.threads() * kBytesPerThread);
}

/// For a message whose block is done: lets its helpers go, and returns its result.
template <class Team>
WPL_ON_GPU wpl_device_completion conclude(FifoCall<Team>& call, wpl_device_completion result) {
  const Message& message = call.message;
  call.dismiss_helpers();
  if (message.shares > 1 && message.completion != nullptr && call.team.is_leader()) {
    const wpl_status status =
        combine_statuses<Team>(message.scratch, call.share, message.shares, result.status);
    if (status != result.status) {
      result = {status, message.peer, message.tag, 0, 0};
    }
  }
  return result;
}

/// Goes on with a message whose first attempt has not ended it.
template <class Team>
WPL_OUT_OF_LINE wpl_device_completion resume_message(Team team, const PortHandle& port,
                                                     const Message& message, Progress progress) {
  const wpl_device_completion result = MessageWait<Team>(team, port, message, progress).run();
  FifoCall<Team> call(team, port, message, progress);
  return conclude(call, result);
}

WPL_ON_GPU Progress start_of(const Message& message, bool leads) {
  return {leads ? Phase::kGate : Phase::kPlan, leads && message.shares > 1};
}

/// For the library's kernels, whose launch bounds limit their registers. It inlines the first
/// attempt. Of several blocks, only the leading one's leader gets the whole message's result.
template <class Team>
WPL_ON_GPU wpl_device_completion run_message(Team team, const PortHandle& port,
                                             const Message& message, bool leads) {
  FifoCall<Team> call(team, port, message, start_of(message, leads));
  if (leads) {
    message.sends() ? lead_send(call) : lead_receive(call);
  }
  if (call.phase == Phase::kPlan || call.phase == Phase::kCopy) {
    message.sends() ? copy_out(call) : copy_in(call);
  }
  if (WPL_RARELY(call.phase != Phase::kDone)) {
    return resume_message(team, port, message, call);
  }
  return conclude(call, success_of(message, call));
}

/// For a user's kernel, which may have no launch bounds. It inlines only what a short message
/// needs.
template <class Team>
WPL_ON_GPU wpl_device_completion run_message_alone(Team team, const PortHandle& port,
                                                   const Message& message) {
  FifoCall<Team> call(team, port, message, start_of(message, true));
  message.sends() ? lead_send(call) : lead_receive(call);
  if (WPL_RARELY(call.phase != Phase::kDone)) {
    // Only these copies need an address, so the originals stay in registers.
    return resume_message(team, PortHandle(port), Message(message), call);
  }
  return success_of(message, call);
}

}  // namespace warpline::device::detail
