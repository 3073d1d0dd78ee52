// The entry points of collectives, and of splitting a comm.
#include "coll/collectives.hpp"

#include <cstring>

#include "api/boundary.hpp"
#include "coll/split.hpp"

namespace wpl {
namespace {

using coll::Collectives;

/// Runs an entry point's body, and names the collective in its error.
template <class Body>
wpl_status guarded_as(wpl_comm* comm, const wpl_collective* collective, Body body) noexcept {
  try {
    body(required(unwrap(comm), "comm"));
    return WPL_OK;
  } catch (...) {
    return report(Verb::kCollective, 0, collective_kind_of(collective), current_error());
  }
}

/// Runs the steps that precede a host-started collective. If they throw, the collective still takes
/// its place in the order and fails there, so that the other ranks do not wait for it.
template <class Prepare>
auto or_fail_in_order(Comm& comm, Prepare prepare) {
  try {
    return prepare();
  } catch (...) {
    Collectives::fail_in_order(comm, current_error());
    throw;
  }
}

/// Returns the caller's description, or a copy in `room` if it is of an older, shorter form.
const wpl_collective& checked_collective(const wpl_collective* collective, wpl_collective& room) {
  if (collective == nullptr) [[unlikely]] {
    throw Error(WPL_ERR_INVALID,
                "`collective` is NULL, which means that its caller has refused the arguments");
  }
  if (collective->struct_bytes != sizeof *collective) [[unlikely]] {
    if (collective->struct_bytes == kFirstBytes<wpl_collective>) {
      room = {};
      std::memcpy(&room, collective, kFirstBytes<wpl_collective>);
      return room;
    }
    check_struct_bytes(collective, collective->struct_bytes, sizeof *collective);
  }
  return *collective;
}

Request* start_without_waiting(Comm& comm, const wpl_collective& given, bool keeps_handle) {
  if (given.timeout_us != 0) {
    throw Error(WPL_ERR_INVALID,
                "a call that does not block takes no timeout; give it to the wait");
  }
  if (!keeps_handle && given.queue == nullptr) {
    throw Error(WPL_ERR_INVALID, "`request` is NULL, and there is no `queue`");
  }
  drive_if_watched(comm, unwrap(given.queue));
  return Collectives::start(
      comm, given,
      keeps_handle ? Collectives::Caller::kKeepsHandle : Collectives::Caller::kDetaches);
}

constexpr wpl_collective kBarrier = [] {
  wpl_collective barrier{};
  barrier.kind = WPL_COLLECTIVE_BARRIER;
  return barrier;
}();

}  // namespace
}  // namespace wpl

using namespace wpl;

wpl_status wpl_collective_run(wpl_comm* comm, const wpl_collective* collective) {
  return guarded_as(comm, collective, [&](Comm& owner) {
    Duration timeout{};
    Request* const request = or_fail_in_order(owner, [&] {
      wpl_collective room;
      const wpl_collective& given = checked_collective(collective, room);
      timeout = timeout_without_queue(given);
      return Collectives::start(owner, given, Collectives::Caller::kWaits);
    });
    if (request != nullptr) {
      Collectives::finish(*request, timeout);
    }
  });
}

wpl_status wpl_collective_start(wpl_comm* comm, const wpl_collective* collective,
                                wpl_request** request) {
  if (request != nullptr) {
    *request = nullptr;
  }
  return guarded_as(comm, collective, [&](Comm& owner) {
    Request* const started = or_fail_in_order(owner, [&] {
      wpl_collective room;
      return start_without_waiting(owner, checked_collective(collective, room), request != nullptr);
    });
    if (request != nullptr) {
      *request = wrap(started);
    }
    drive_if_watched(owner, unwrap(collective->queue));
  });
}

wpl_status wpl_collective_enqueue(wpl_comm* comm, const wpl_collective* collective,
                                  wpl_stream stream) {
  return guarded_as(comm, collective, [&](Comm& owner) {
    try {
      wpl_collective room;
      const wpl_collective& given = checked_collective(collective, room);
      Collectives::enqueue(owner, given, timeout_without_queue(given), stream);
    } catch (...) {
      Collectives::fail_in_order_on(stream, owner, collective_kind_of(collective), current_error());
      throw;
    }
  });
}

wpl_status wpl_barrier(wpl_comm* comm, int64_t timeout_us) {
  return guarded("barrier", [&] {
    Comm& owner = required(unwrap(comm), "comm");
    Duration timeout{};
    Request* const request = or_fail_in_order(owner, [&] {
      timeout = checked_timeout(timeout_us);
      return Collectives::start(owner, kBarrier, Collectives::Caller::kWaits);
    });
    if (request != nullptr) {
      Collectives::finish(*request, timeout);
    }
  });
}

wpl_status wpl_comm_split(wpl_comm* comm, int color, int key, int64_t timeout_us, wpl_comm** part) {
  return guarded("split a comm", [&] {
    Comm& whole = required(unwrap(comm), "comm");
    const Duration timeout = or_fail_in_order(whole, [&] {
      required(part, "part") = nullptr;
      if (color < WPL_NO_COLOR) {
        throw Error(WPL_ERR_INVALID, "the color is {}; for none, use WPL_NO_COLOR", color);
      }
      return checked_timeout(timeout_us);
    });
    const Deadline deadline(timeout.count() < 0 ? whole.context().settings().start_timeout
                                                : timeout);
    *part = reinterpret_cast<wpl_comm*>(coll::split(whole, color, key, deadline).release());
  });
}
