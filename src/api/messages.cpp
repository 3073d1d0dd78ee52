// Sends, receives and probes. Each call first tries its fast path, which needs no options, mutex or
// allocation. The general path then checks everything again, and can say what is wrong.
#include "api/boundary.hpp"
#include "api/reap.hpp"
#include "base/trace.hpp"
#include "core/progress/await.hpp"
#include "core/progress/waiter.hpp"
#include "core/tag/matching_lock.hpp"
#include "gpu/port.hpp"

namespace wpl {
namespace {

struct Call {
  wpl_comm* comm;
  const void* data;
  std::size_t bytes;
  int peer;
  std::uint64_t tag;
  const wpl_op_options* options;
  bool is_send;
  bool blocking;

  [[nodiscard]] Verb verb() const noexcept { return is_send ? Verb::kSend : Verb::kReceive; }
};

bool is_rank(const Comm& comm, int rank) noexcept {
  return static_cast<unsigned>(rank) < static_cast<unsigned>(comm.size());
}

[[gnu::always_inline]] inline bool try_send_now(Comm* comm, const void* data, std::size_t bytes,
                                                int dest, std::uint64_t tag,
                                                const wpl_op_options* options) noexcept {
  if (comm == nullptr || options != nullptr || !is_rank(*comm, dest) || tag == WPL_ANY_TAG ||
      !comm->try_lock_fast()) [[unlikely]] {
    return false;
  }
  const bool sent = comm->locator().is_plain(data, bytes, Access::kRead, WPL_MEMORY_AUTO) &&
                    comm->sender().try_send_now(kUserSpace, dest, tag, data, bytes);
  comm->unlock_fast();
  return sent;
}

[[gnu::always_inline]] inline Request* try_post_now(Comm* comm, void* data, std::size_t bytes,
                                                    int source, std::uint64_t tag,
                                                    const wpl_op_options* options) noexcept {
  if (comm == nullptr || options != nullptr ||
      !(is_rank(*comm, source) || source == WPL_ANY_SOURCE) || !comm->try_lock_fast())
      [[unlikely]] {
    return nullptr;
  }
  Request* request = nullptr;
  if (comm->receiver().is_clear() && comm->is_listening_to(source) &&
      comm->requests().has_spare() &&
      comm->locator().is_plain(data, bytes, Access::kWrite, WPL_MEMORY_AUTO)) [[likely]] {
    request = &comm->requests().create_from_spare(false, kUserSpace, source, tag);
    request->buffer.data = static_cast<std::byte*>(data);
    request->buffer.bytes = bytes;
    comm->receiver().post_now(*request);
  }
  comm->unlock_fast();
  return request;
}

void check_peer(const Comm& comm, int peer, bool is_send) {
  if (is_send && peer == WPL_ANY_SOURCE) {
    throw Error(WPL_ERR_INVALID, "the destination is rank -1, which only a receive may name");
  }
  comm.check_rank(peer, !is_send);
}

void check_options(const Call& call, const wpl_op_options& options) {
  if (call.is_send) {
    check_send_tag(call.tag);
  }
  if (!call.is_send && options.protocol != WPL_PROTOCOL_AUTO) {
    throw Error(WPL_ERR_INVALID, "the `protocol` option is for sends");
  }
  if (call.blocking && options.queue != nullptr) {
    throw Error(WPL_ERR_INVALID, "the `queue` option is for non-blocking calls");
  }
  if (!call.blocking && options.timeout_us != 0) {
    throw Error(WPL_ERR_INVALID,
                "the `timeout_us` option is for blocking calls; give it to the wait");
  }
}

void check_pieces(const Call& call, const wpl_op_options& options) {
  if (options.pieces == nullptr && options.piece_count != 0) {
    throw Error(WPL_ERR_INVALID, "`pieces` is NULL, but `piece_count` is {}", options.piece_count);
  }
  if (options.pieces != nullptr && (call.data != nullptr || call.bytes != 0)) {
    throw Error(WPL_ERR_INVALID, "there is both a buffer and a list of pieces");
  }
}

Buffer locate(Comm& comm, const Call& call, const wpl_op_options& options) {
  const Access access = call.is_send ? Access::kRead : Access::kWrite;
  Buffer buffer =
      options.pieces != nullptr
          ? comm.locator().locate({options.pieces, options.piece_count}, access, options.memory)
          : comm.locator().locate(call.data, call.bytes, access, options.memory,
                                  comm.requests().allocation_in_use());
  if (options.protocol == WPL_PROTOCOL_INLINE && buffer.device != kHost) {
    throw Error(WPL_ERR_INVALID, "the inline protocol cannot send GPU memory");
  }
  if (options.protocol == WPL_PROTOCOL_INLINE && buffer.bytes > WPL_MAX_INLINE_BYTES) {
    throw Error(WPL_ERR_INVALID, "the inline protocol carries at most {} bytes, not {}",
                WPL_MAX_INLINE_BYTES, buffer.bytes);
  }
  return buffer;
}

/// The general path of a send or a receive. It leaves `*request` alone for a send that ends at
/// once.
void start(const Call& call, const wpl_op_options& options, Request** request) {
  Comm& comm = required(unwrap(call.comm), "comm");
  check_peer(comm, call.peer, call.is_send);
  check_options(call, options);
  check_pieces(call, options);
  Queue* const queue = unwrap(options.queue);
  if (request == nullptr && queue == nullptr) {
    throw Error(WPL_ERR_INVALID, "`request` is NULL, and the options name no queue");
  }
  drive_if_watched(comm, queue);
  Port::release_deferred_if_quiet(comm);
  {
    const MatchingLock comm_lock(comm, call.is_send, call.peer, options.timeout_us);
    Buffer buffer = locate(comm, call, options);
    if (call.is_send && buffer.plain() && queue == nullptr && options.cookie == nullptr &&
        options.protocol != WPL_PROTOCOL_DIRECT &&
        comm.sender().try_send_now(kUserSpace, call.peer, call.tag, buffer.data, buffer.bytes)) {
      return;
    }
    const TraceRange range(
        [&] { return "start: " + name_operation(call.verb(), call.peer, call.tag); });
    Request& started = comm.start({call.is_send, kUserSpace, call.peer, call.tag, std::move(buffer),
                                   options.protocol, queue, options.cookie, request == nullptr});
    if (request != nullptr) {
      *request = &started;
    }
  }
  drive_if_watched(comm, queue);
}

[[gnu::noinline]] wpl_status start_general(const Call& call, wpl_request** handle) noexcept {
  Request* request = nullptr;
  wpl_status status = WPL_OK;
  try {
    start(call, checked_op_options(call.options), handle != nullptr ? &request : nullptr);
  } catch (...) {
    status = report(call.verb(), call.peer, call.tag, current_error());
  }
  if (handle != nullptr) {
    *handle = wrap(request);
  }
  return status;
}

[[gnu::noinline]] wpl_status finish_slowly(Request& request, Duration timeout,
                                           wpl_completion* completion) noexcept {
  await_or_withdraw(request, timeout);
  const Comm::Lock comm_lock(*request.comm);
  return reap(request, completion);
}

[[gnu::always_inline]] inline wpl_status finish(Request& request, Duration timeout,
                                                wpl_completion* completion,
                                                int patience = 1) noexcept {
  {
    Comm& comm = *request.comm;
    const Comm::Lock comm_lock(comm);
    if (spin_for(comm, request, true, patience)) [[likely]] {
      return reap(request, completion);
    }
  }
  return finish_slowly(request, timeout, completion);
}

[[gnu::noinline]] wpl_status block_general(const Call& call, wpl_completion* completion) noexcept {
  Request* request = nullptr;
  Duration timeout{};
  try {
    const wpl_op_options options = checked_op_options(call.options);
    timeout = checked_option_timeout(options.timeout_us);
    start(call, options, &request);
  } catch (...) {
    const wpl_status status = report(call.verb(), call.peer, call.tag, current_error());
    fill_blank(completion, status);
    return status;
  }
  if (request == nullptr) {
    return WPL_OK;
  }
  // A GPU takes some microseconds over the shortest copy.
  return finish(*request, timeout, completion, request->buffer.device != kHost ? 6 : 1);
}

wpl_status probe(Comm& comm, int source, std::uint64_t tag, Duration timeout,
                 wpl_completion* completion) {
  check_peer(comm, source, false);
  const auto is_found = [&] {
    const MatchingLock comm_lock(comm, source, MatchingLock::Briefly());
    const IncomingMessage* found = comm_lock.has_matching() ? comm.probe(source, tag) : nullptr;
    if (found != nullptr && completion != nullptr) {
      const std::uint64_t bytes = found->message_bytes();
      *completion = {WPL_OK, found->source, found->tag, bytes, bytes, nullptr, "", {}};
    }
    return found != nullptr;
  };
  if (is_found()) {
    return WPL_OK;
  }
  if (timeout == Duration::zero()) {
    poll_once(comm);
    return is_found() ? WPL_OK : WPL_PENDING;
  }
  const TraceRange range("wait: probe");
  if (const std::optional<Deadline> late = wait_until(comm, timeout, is_found)) {
    const Comm::Lock comm_lock(comm);
    throw Error(WPL_ERR_TIMEOUT, "timed out after {}: {}", late->describe(),
                comm.receiver().explain_absence(kUserSpace, source));
  }
  return WPL_OK;
}

void query_path(const Call& call, wpl_path_info& info) {
  Comm& comm = required(unwrap(call.comm), "comm");
  check_info(info);
  check_enum(info.receiver, WPL_RECEIVER_GPU, "kind of receiver");
  const wpl_op_options options = checked_op_options(call.options);
  check_peer(comm, call.peer, true);
  check_pieces(call, options);
  const Comm::Lock comm_lock(comm);
  const Buffer buffer = locate(comm, call, options);
  const bool to_gpu = info.receiver == WPL_RECEIVER_ALIKE ? buffer.device != kHost
                                                          : info.receiver == WPL_RECEIVER_GPU;
  fill_path_info(comm.query_path({call.peer, buffer, options.protocol}, to_gpu), info);
}

}  // namespace
}  // namespace wpl

using namespace wpl;

wpl_status wpl_send(wpl_comm* comm, const void* data, size_t bytes, int dest, uint64_t tag,
                    const wpl_op_options* options) {
  if (try_send_now(unwrap(comm), data, bytes, dest, tag, options)) [[likely]] {
    return WPL_OK;
  }
  return block_general({comm, data, bytes, dest, tag, options, true, true}, nullptr);
}

wpl_status wpl_isend(wpl_comm* comm, const void* data, size_t bytes, int dest, uint64_t tag,
                     const wpl_op_options* options, wpl_request** request) {
  if (request != nullptr) [[likely]] {
    *request = nullptr;
    if (try_send_now(unwrap(comm), data, bytes, dest, tag, options)) [[likely]] {
      return WPL_OK;
    }
  }
  return start_general({comm, data, bytes, dest, tag, options, true, false}, request);
}

wpl_status wpl_recv(wpl_comm* comm, void* data, size_t bytes, int source, uint64_t tag,
                    const wpl_op_options* options, wpl_completion* completion) {
  if (Request* request = try_post_now(unwrap(comm), data, bytes, source, tag, options)) [[likely]] {
    return finish(*request, Duration(WPL_DEFAULT_TIMEOUT), completion);
  }
  return block_general({comm, data, bytes, source, tag, options, false, true}, completion);
}

wpl_status wpl_irecv(wpl_comm* comm, void* data, size_t bytes, int source, uint64_t tag,
                     const wpl_op_options* options, wpl_request** request) {
  if (request != nullptr) [[likely]] {
    if (Request* posted = try_post_now(unwrap(comm), data, bytes, source, tag, options))
        [[likely]] {
      *request = wrap(posted);
      unwrap(comm)->progress_flags.watch();
      return WPL_OK;
    }
  }
  return start_general({comm, data, bytes, source, tag, options, false, false}, request);
}

wpl_status wpl_path_query(wpl_comm* comm, const void* data, size_t bytes, int dest,
                          const wpl_op_options* options, wpl_path_info* info) {
  return guarded("query a path", [&] {
    query_path({comm, data, bytes, dest, 0, options, true, true}, required(info, "info"));
  });
}

wpl_status wpl_probe(wpl_comm* comm, int source, uint64_t tag, int64_t timeout_us,
                     wpl_completion* completion) {
  wpl_status status = WPL_OK;
  try {
    status = probe(required(unwrap(comm), "comm"), source, tag,
                   checked_timeout_or_no_wait(timeout_us), completion);
  } catch (...) {
    const Error error = current_error();
    status = guarded("probe", [&] {
      return report("probe for a " + name_operation(Verb::kReceive, source, tag), error);
    });
  }
  if (status != WPL_OK) {
    fill_blank(completion, status);
  }
  return status;
}
