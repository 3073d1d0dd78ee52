// Collectives.
#include "coll/collectives.hpp"

#include "api/boundary.hpp"
#include "coll/split.hpp"

namespace wpl {
namespace {

/// Runs an entry point's body on the checked struct, and names the collective in its error.
template <class Body>
wpl_status with_collective(wpl_comm* comm, const wpl_collective* collective, Body body) noexcept {
  try {
    if (required(collective, "collective").struct_bytes != sizeof *collective) [[unlikely]] {
      check_struct_bytes(collective, collective->struct_bytes, sizeof *collective);
    }
    body(required(unwrap(comm), "comm"), *collective);
    return WPL_OK;
  } catch (...) {
    const bool is_whole = collective != nullptr && collective->struct_bytes >= sizeof *collective;
    return report(Verb::kCollective, 0, is_whole ? collective->kind : 0, current_error());
  }
}

Duration timeout_without_queue(const wpl_collective& given) {
  if (given.queue != nullptr) {
    throw Error(WPL_ERR_INVALID, "only wpl_collective_start takes a `queue`");
  }
  return given.timeout_us == 0 ? Duration(WPL_NO_TIMEOUT) : checked_timeout(given.timeout_us);
}

}  // namespace
}  // namespace wpl

using namespace wpl;

wpl_status wpl_collective_run(wpl_comm* comm, const wpl_collective* collective) {
  return with_collective(comm, collective, [](Comm& owner, const wpl_collective& given) {
    coll::Collectives::run(owner, given, timeout_without_queue(given));
  });
}

wpl_status wpl_collective_start(wpl_comm* comm, const wpl_collective* collective,
                                wpl_request** request) {
  if (request != nullptr) {
    *request = nullptr;
  }
  return with_collective(comm, collective, [&](Comm& owner, const wpl_collective& given) {
    if (given.timeout_us != 0) {
      throw Error(WPL_ERR_INVALID,
                  "a call that does not block takes no timeout; give it to the wait");
    }
    if (request == nullptr && given.queue == nullptr) {
      throw Error(WPL_ERR_INVALID, "`request` is NULL, and there is no `queue`");
    }
    const auto* const queue = unwrap(given.queue);
    if (queue != nullptr && queue->is_watched()) {
      drive_in_background(owner);  // Here a failure to start the thread can still refuse the call.
    }
    Request* const started = coll::Collectives::start(owner, given, request == nullptr);
    if (request != nullptr) {
      *request = wrap(started);
    }
    if (queue != nullptr && queue->is_watched()) {
      drive_in_background(owner);  // The thread may have let go of the comm meanwhile.
    }
  });
}

wpl_status wpl_collective_enqueue(wpl_comm* comm, const wpl_collective* collective,
                                  wpl_stream stream) {
  return with_collective(comm, collective, [&](Comm& owner, const wpl_collective& given) {
    coll::Collectives::enqueue(owner, given, timeout_without_queue(given), stream);
  });
}

wpl_status wpl_barrier(wpl_comm* comm, const wpl_op_options* options) {
  return guarded("barrier", [&] {
    const wpl_op_options how = checked_op_options(options);
    if (how.protocol != WPL_PROTOCOL_AUTO || how.pieces != nullptr || how.piece_count != 0 ||
        how.queue != nullptr) {
      throw Error(WPL_ERR_INVALID, "it takes no `protocol`, `pieces` or `queue` option");
    }
    static constexpr wpl_collective kBarrier = [] {
      wpl_collective barrier{};
      barrier.kind = WPL_BARRIER;
      return barrier;
    }();
    coll::Collectives::run(required(unwrap(comm), "comm"), kBarrier,
                           checked_option_timeout(how.timeout_us));
    return WPL_OK;
  });
}

wpl_status wpl_comm_split(wpl_comm* comm, int color, int key, int64_t timeout_us, wpl_comm** part) {
  return guarded("split a comm", [&] {
    required(part, "part") = nullptr;
    Comm& whole = required(unwrap(comm), "comm");
    if (color < WPL_NO_COLOR) {
      throw Error(WPL_ERR_INVALID, "the color is {}; for none, use WPL_NO_COLOR", color);
    }
    const Duration timeout = checked_timeout(timeout_us);
    const Deadline deadline(timeout.count() < 0 ? whole.context().settings().start_timeout
                                                : timeout);
    *part = reinterpret_cast<wpl_comm*>(coll::split(whole, color, key, deadline).release());
    return WPL_OK;
  });
}
