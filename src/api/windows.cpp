// Windows, and the operations on them.
#include "api/boundary.hpp"
#include "base/bytes.hpp"
#include "base/small_copy.hpp"
#include "coll/collectives.hpp"
#include "core/rma/region.hpp"
#include "core/rma/waits.hpp"
#include "gpu/port.hpp"

namespace wpl {
namespace {

Window* unwrap_window(wpl_window* window) { return reinterpret_cast<Window*>(window); }

/// The fast path of a put or a get: a CPU copy to or from a mapped region of host memory.
template <Verb kVerb>
[[gnu::always_inline]] inline bool try_copy_now(Window* window, std::byte* data, std::size_t bytes,
                                                int rank, std::uint64_t offset) noexcept {
  const Target* const target = window != nullptr ? window->find(rank) : nullptr;
  if (target == nullptr || target->mapped == nullptr || offset > target->key.bytes ||
      bytes > target->key.bytes - offset || !window->comm.try_lock_fast()) [[unlikely]] {
    return false;
  }
  Comm& comm = window->comm;
  const bool plain =
      target->may_live() && !target->owner_life->is_released() && !comm.peer(rank).loss &&
      comm.locator().is_plain(data, bytes, kVerb == Verb::kPut ? Access::kRead : Access::kWrite,
                              WPL_MEMORY_AUTO);
  if (plain) [[likely]] {
    comm.state().peer(rank).counters.count_mapped_access(kVerb == Verb::kPut, bytes);
  }
  comm.unlock_fast();
  if (!plain) [[unlikely]] {
    return false;
  }
  std::byte* const to = kVerb == Verb::kPut ? target->mapped + offset : data;
  const std::byte* const from = kVerb == Verb::kPut ? data : target->mapped + offset;
  if (bytes <= WPL_MAX_INLINE_BYTES) {
    copy_small(to, from, static_cast<std::uint32_t>(bytes));
  } else {
    std::memmove(to, from, bytes);
  }
  return true;
}

WordUpdate::Kind kind_of(wpl_atomic_op operation) {
  check_enum(operation, WPL_ATOMIC_COMPARE_SWAP, "atomic operation");
  constexpr std::array kKinds{WordUpdate::Kind::kAdd, WordUpdate::Kind::kSwap,
                              WordUpdate::Kind::kCompareSwap};
  return kKinds[operation];
}

std::optional<RmaAtomic> signal_of(const RmaParams& params, const wpl_access_options& options) {
  if (options.signal_window == nullptr) {
    if (options.signal_op != 0 || options.signal_offset != 0 || options.signal_value != 0) {
      throw Error(WPL_ERR_INVALID, "the options describe a signal, but give no `signal_window`");
    }
    return std::nullopt;
  }
  Window& signalled = *unwrap_window(options.signal_window);
  if (params.verb == Verb::kAtomic || options.signal_op == WPL_ATOMIC_COMPARE_SWAP) {
    throw Error(WPL_ERR_INVALID, "a signal follows a put or a get, and is an add or a swap");
  }
  if (&signalled.comm != &params.window->comm) {
    throw Error(WPL_ERR_INVALID, "the signal's window belongs to another comm");
  }
  return RmaAtomic{&signalled.require(params.peer, true), options.signal_offset,
                   kind_of(options.signal_op), options.signal_value};
}

void describe_transfer(RmaParams& params, const void* data, std::size_t bytes, std::uint64_t offset,
                       const wpl_access_options& options) {
  for (const wpl_layout* layout : {options.local_layout, options.remote_layout}) {
    static_cast<void>(checked_options(layout));
  }
  check_enum(options.memory, WPL_MEMORY_HOST, "memory kind");
  params.offset = offset;
  params.local_layout = options.local_layout;
  params.remote_layout = options.remote_layout;
  params.buffer = params.window->comm.locator().locate(
      data, bytes, params.verb == Verb::kPut ? Access::kRead : Access::kWrite, options.memory);
}

/// The general path of a one-sided operation. `describe` fills in the buffer or the atomic of its
/// parameters, and is called with the comm lock.
template <class Describe>
[[gnu::noinline]] wpl_status start_rma(Verb verb, wpl_window* window, int rank,
                                       const wpl_access_options* given, wpl_request** handle,
                                       Describe describe) noexcept {
  Request* request = nullptr;
  wpl_status status = WPL_OK;
  try {
    const wpl_access_options options = checked_options(given);
    RmaParams params;
    params.verb = verb;
    params.window = &required(unwrap_window(window), "window");
    params.peer = rank;
    Comm& comm = params.window->comm;
    Queue* const queue = unwrap(options.queue);
    drive_if_watched(comm, queue);
    {
      const Comm::Lock comm_lock(comm);
      params.change = signal_of(params, options);
      describe(params, options);
      request = comm.start(params, queue, options.cookie, handle == nullptr);
    }
    drive_if_watched(comm, queue);
  } catch (...) {
    status = report(verb, rank, 0, current_error());
  }
  if (handle != nullptr) {
    *handle = wrap(request);
  }
  return status;
}

template <Verb kVerb>
[[gnu::always_inline]] inline wpl_status put_or_get(wpl_window* window, const void* data,
                                                    std::size_t bytes, int rank,
                                                    std::uint64_t offset,
                                                    const wpl_access_options* options,
                                                    wpl_request** request) noexcept {
  if (options == nullptr &&
      try_copy_now<kVerb>(unwrap_window(window), static_cast<std::byte*>(const_cast<void*>(data)),
                          bytes, rank, offset)) [[likely]] {
    if (request != nullptr) {
      *request = nullptr;
    }
    return WPL_OK;
  }
  return start_rma(kVerb, window, rank, options, request,
                   [=](RmaParams& params, const wpl_access_options& how) {
                     describe_transfer(params, data, bytes, offset, how);
                   });
}

}  // namespace
}  // namespace wpl

using namespace wpl;

wpl_status wpl_region_key_create(wpl_region* region, wpl_comm* comm, wpl_region_key* key) {
  return guarded("create a key", [&] {
    required(key, "key") = {};
    const RegionKey made = required(unwrap(comm), "comm")
                               .expose(required(reinterpret_cast<Region*>(region), "region"));
    std::memcpy(key, &made, sizeof made);
  });
}

wpl_status wpl_window_create(wpl_comm* comm, wpl_region* region, int64_t timeout_us,
                             wpl_window** window) {
  return guarded("create a window", [&] {
    required(window, "window") = nullptr;
    Comm& owner = required(unwrap(comm), "comm");
    const Duration timeout = checked_timeout(timeout_us);
    // A rank whose region is refused still takes part, so that the others do not wait for it.
    RegionKey mine{};
    std::optional<Error> refusal;
    try {
      mine = region != nullptr ? owner.expose(*reinterpret_cast<Region*>(region)) : mine;
    } catch (const Error& error) {
      refusal = error;
      mine.rank = -1;
    }
    std::vector<RegionKey> keys(static_cast<std::size_t>(owner.size()));
    coll::Collectives::allgather(owner, bytes_of(mine), std::as_writable_bytes(std::span(keys)),
                                 timeout);
    const auto refused =
        std::ranges::find_if(keys, [](const RegionKey& key) { return key.rank < 0; });
    if (refused != keys.end()) {
      throw refusal.value_or(
          Error(WPL_ERR_INVALID, "rank {}'s region was refused", refused - keys.begin()));
    }
    Window& made = owner.add_window(0, keys);
    coll::Collectives::windows_of(owner).add(made);
    *window = reinterpret_cast<wpl_window*>(&made);
  });
}

wpl_status wpl_window_from_key(wpl_comm* comm, const wpl_region_key* key, wpl_window** window) {
  return guarded("create a window", [&] {
    required(window, "window") = nullptr;
    RegionKey read{};
    std::memcpy(static_cast<void*>(&read), &required(key, "key"), sizeof read);
    if (read.magic == 0) {
      throw Error(WPL_ERR_INVALID, "that is not a region's key");
    }
    *window = reinterpret_cast<wpl_window*>(
        &required(unwrap(comm), "comm").add_window(read.rank, {&read, 1}));
  });
}

void wpl_window_destroy(wpl_window* window) {
  if (window != nullptr && !unwrap_window(window)->comm.is_inherited()) {
    Comm& comm = unwrap_window(window)->comm;
    if (unwrap_window(window)->targets().size() == static_cast<std::size_t>(comm.size())) {
      static_cast<void>(guarded("destroy a window", [&] {
        coll::Collectives::windows_of(comm).forget(*unwrap_window(window));
      }));
    }
    Port* const port = Port::if_open(comm);
    const bool has_waited = port != nullptr && port->windows().forget(*unwrap_window(window));
    const bool has_imports = close_window(*unwrap_window(window));
    if (has_waited || has_imports) {
      comm.context().accelerator()->await_driver_thread();
      comm.context().accelerator()->release_deferred();
    }
  }
}

uint64_t wpl_window_bytes(const wpl_window* window, int rank) {
  const Target* const target =
      window != nullptr ? unwrap_window(const_cast<wpl_window*>(window))->find(rank) : nullptr;
  return target != nullptr ? target->key.bytes : 0;
}

wpl_status wpl_iput(wpl_window* window, const void* data, size_t bytes, int rank, uint64_t offset,
                    const wpl_access_options* options, wpl_request** request) {
  return put_or_get<Verb::kPut>(window, data, bytes, rank, offset, options, request);
}

wpl_status wpl_iget(wpl_window* window, void* data, size_t bytes, int rank, uint64_t offset,
                    const wpl_access_options* options, wpl_request** request) {
  return put_or_get<Verb::kGet>(window, data, bytes, rank, offset, options, request);
}

wpl_status wpl_iatomic(wpl_window* window, wpl_atomic_op op, uint64_t expected, uint64_t operand,
                       uint64_t* before, int rank, uint64_t offset,
                       const wpl_access_options* options, wpl_request** request) {
  return start_rma(
      Verb::kAtomic, window, rank, options, request,
      [=](RmaParams& params, const wpl_access_options& how) {
        if (how.local_layout != nullptr || how.remote_layout != nullptr) {
          throw Error(WPL_ERR_INVALID, "an atomic operation takes no layout");
        }
        if (before != nullptr) {
          static_cast<void>(params.window->comm.locator().locate(before, sizeof *before,
                                                                 Access::kWrite, WPL_MEMORY_HOST));
        }
        params.change = {
            &params.window->require(rank, true), offset, kind_of(op), operand, expected, before};
      });
}

wpl_status wpl_window_path_query(wpl_window* window, wpl_direction direction, const void* data,
                                 size_t bytes, int rank, uint64_t offset,
                                 const wpl_access_options* options, wpl_path_info* info) {
  return guarded("query a path", [&] {
    check_info(required(info, "info"));
    check_enum(direction, WPL_DIRECTION_GET, "direction");
    const wpl_access_options how = checked_options(options);
    RmaParams params;
    params.verb = direction == WPL_DIRECTION_PUT ? Verb::kPut : Verb::kGet;
    params.window = &required(unwrap_window(window), "window");
    params.peer = rank;
    const Comm::Lock comm_lock(params.window->comm);
    params.change = signal_of(params, how);
    describe_transfer(params, data, bytes, offset, how);
    fill_path_info(params.window->comm.rma_engine().query_path(params), *info);
  });
}

wpl_status wpl_flush(wpl_window* window, int rank, int64_t timeout_us) {
  return guarded("flush", [&] {
    flush(required(unwrap_window(window), "window"),
          rank == WPL_ALL_RANKS ? std::nullopt : std::optional(rank), checked_timeout(timeout_us));
  });
}

wpl_status wpl_wait_word(wpl_comm* comm, const uint64_t* word, uint64_t value, int source,
                         wpl_comparison comparison, int64_t timeout_us, uint64_t* seen) {
  return guarded("wait for a word", [&]() -> wpl_status {
    Comm& owner = required(unwrap(comm), "comm");
    check_enum(comparison, WPL_WORD_NOT_EQUAL, "comparison");
    owner.check_rank(source, /*may_be_any*/ true);
    if (reinterpret_cast<std::uintptr_t>(word) % sizeof *word != 0) {
      throw Error(WPL_ERR_INVALID, "the word at {} is not aligned to 8 bytes", fmt::ptr(word));
    }
    std::uint64_t unwanted = 0;
    return wait_word(owner, {word, comparison, value, source},
                     checked_timeout_or_no_wait(timeout_us), seen != nullptr ? *seen : unwanted)
               ? WPL_OK
               : WPL_PENDING;
  });
}
