#include "core/tag/undo.hpp"

#include "base/completion.hpp"
#include "core/comm.hpp"
#include "core/progress/waiter.hpp"
#include "core/tag/matching_lock.hpp"

namespace wpl {
namespace {

void download_block(Comm& comm, const Buffer& buffer, std::uint64_t offset,
                    std::span<std::byte> to) {
  CommState& state = comm.state();
  AwaitedCompletion download;
  Block* block = nullptr;
  {
    const Comm::Lock comm_lock(comm);
    block = &state.staging.take(buffer.device, kUsualBlockBytes);
    block->filled = static_cast<std::uint32_t>(to.size());
    state.copier.add(buffer.device,
                     state.staging.copies(Staging::Direction::kFromGpu, *block, buffer, offset),
                     download);
    state.has_work = true;
  }
  drive_until(comm, [&] { return download.has_ended; });
  std::copy_n(block->data, to.size(), to.data());
  const Comm::Lock comm_lock(comm);
  state.staging.give_back(*block);
  if (download.failure) {
    throw Error(*download.failure);
  }
}

MessageBytes read_back(const Request& request) {
  MessageBytes message(request.result.bytes);
  const std::span<std::byte> to = message.span();
  if (request.buffer.device == kHost) {
    request.buffer.copy_out(0, to);
    return message;
  }
  for (std::size_t at = 0; at < to.size(); at += kUsualBlockBytes) {
    download_block(*request.comm, request.buffer, at,
                   to.subspan(at, std::min<std::size_t>(kUsualBlockBytes, to.size() - at)));
  }
  return message;
}

/// Needs the comm lock.
bool can_be_undone(const Request& request) {
  const bool has_message = request.verb() == Verb::kReceive && request.place != Request::kNoPlace;
  return (has_message || request.verb() == Verb::kCollective) && !request.failure &&
         !request.comm->aborted();
}

}  // namespace

void undo(Request& request, const Error& why) {
  Comm& comm = *request.comm;
  {
    const Comm::Lock comm_lock(comm);
    if (!can_be_undone(request)) {
      return;
    }
    if (request.verb() == Verb::kCollective) {
      comm.state().collective_order(request.space).note_undone(request.place);
      comm.requests().mark_failed(request, why);
      return;
    }
    if (comm.receiver().has_overwritten(request)) {
      throw Error(WPL_ERR_INVALID,
                  "a later receive has written over it; give up a receive before you reuse its "
                  "buffer");
    }
  }
  MessageBytes message = read_back(request);
  const MatchingLock comm_lock(comm, false, request.result.peer);
  comm.receiver().put_back(request, std::move(message));
  comm.requests().mark_failed(request, why);
}

}  // namespace wpl
