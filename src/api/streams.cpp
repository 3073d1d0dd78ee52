// Ports, and operations in stream order.
#include "api/batch.hpp"
#include "api/boundary.hpp"
#include "api/device_handle.hpp"
#include "coll/collectives.hpp"
#include "gpu/group.hpp"
#include "gpu/launch.hpp"
#include "gpu/make_op.hpp"

namespace wpl {
namespace {

void add_entry(Batch& batch, const wpl_batch_entry& entry) {
  Comm& comm = required(unwrap(entry.comm), "comm");
  if ((entry.operation == nullptr) == (entry.collective == nullptr)) {
    throw Error(WPL_ERR_INVALID, "exactly one of `operation` and `collective` must be NULL");
  }
  check_flags(entry.flags, WPL_ENTRY_IN_ORDER);
  if (entry.operation != nullptr) {
    batch.add(comm, entry.stream, checked_options(entry.operation), entry.flags != 0);
  } else {
    const wpl_collective given = checked_options(entry.collective);
    batch.add(comm, entry.stream, given, timeout_without_queue(given));
  }
}

/// Fails each collective of a refused batch in its place, so that the other ranks do not wait for
/// it. An entry of the wrong size ends the list, since nothing can be known of the rest.
void fail_collectives_of(const wpl_batch_entry& first, std::size_t count,
                         const Error& why) noexcept {
  try {
    for (std::size_t i = 0; i < count; ++i) {
      const wpl_batch_entry entry = checked_element(first, i);
      if (entry.comm != nullptr && entry.collective != nullptr) {
        coll::Collectives::fail_in_order_on(entry.stream, *unwrap(entry.comm),
                                            collective_kind_of(entry.collective), why);
      }
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the caller reports `why`.
  }
}

/// Tending a link finds that a peer has gone, and the poll after it reports the loss. The lock then
/// wakes the progress thread, whose proxy the waiting kernels are about to need.
void look_for_lost_peers(Comm& comm) {
  Comm::Lock comm_lock(comm);
  const bool has_tended = comm.tend(Clock::now(), false);
  const bool has_progressed = comm.progress(Reach::kEverywhere);
  if (!comm.poll_hooks() && !has_tended && !has_progressed) {
    comm_lock.changed_nothing();
  }
}

}  // namespace
}  // namespace wpl

using namespace wpl;

wpl_status wpl_port_open(wpl_comm* comm) {
  return guarded("open the port",
                 [&] { static_cast<void>(Port::of(required(unwrap(comm), "comm"))); });
}

wpl_status wpl_port_device_handle(wpl_comm* comm, uint32_t version, wpl_device_port* handle) {
  return guarded("get the port's device handle", [&] {
    check_device_version(version);
    required(handle, "handle") = {};
    hand_out(Port::of(required(unwrap(comm), "comm")), std::uint64_t{0}, *handle);
  });
}

wpl_status wpl_port_status(wpl_comm* comm, uint64_t flags) {
  return guarded("on the GPU", [&]() -> wpl_status {
    check_flags(flags, WPL_PORT_CLEAR | WPL_PORT_SYNCHRONIZE | WPL_PORT_FLUSH | WPL_PORT_POLL |
                           WPL_PORT_SKIP_REFUSED);
    Port* const port = Port::if_open(required(unwrap(comm), "comm"));
    if (port == nullptr) {
      return WPL_OK;
    }
    if ((flags & WPL_PORT_SYNCHRONIZE) != 0) {
      port->drain();
    }
    if ((flags & WPL_PORT_FLUSH) != 0) {
      await_ordered_launches(*port);
    }
    if ((flags & WPL_PORT_POLL) != 0) {
      look_for_lost_peers(port->comm());
    }
    const Comm::QuietLock comm_lock(port->comm());
    const std::optional<Error> failure =
        port->failures().read((flags & WPL_PORT_CLEAR) != 0, (flags & WPL_PORT_SKIP_REFUSED) != 0);
    return failure ? report("on the GPU", *failure) : WPL_OK;
  });
}

wpl_status wpl_window_device_handle(wpl_window* window, uint32_t version,
                                    wpl_device_window* handle) {
  return guarded("get a window's device handle", [&] {
    check_device_version(version);
    required(handle, "handle") = {};
    Window& shown = required(reinterpret_cast<Window*>(window), "window");
    Port& port = Port::of(shown.comm);
    hand_out(port, port.windows().handle_of(shown, true), *handle);
  });
}

wpl_status wpl_enqueue(wpl_comm* comm, const wpl_operation* operation, wpl_stream stream) {
  return guarded("enqueue an operation", [&] {
    const wpl_operation given = checked_options(&required(operation, "operation"));
    Port& port = Port::to_enqueue_on(required(unwrap(comm), "comm"));
    enqueue(port, stream, make_op(given, port));
  });
}

wpl_status wpl_enqueue_batch(const wpl_batch_entry* entries, size_t count) {
  return guarded("enqueue a batch", [&] {
    Batch batch(count);
    for (std::size_t i = 0; i < count; ++i) {
      const wpl_batch_entry& first = required(entries, "entries");
      try {
        add_entry(batch, checked_element(first, i));
      } catch (...) {
        const Error why = current_error();
        fail_collectives_of(first, count, why);
        throw Error(why, "entry {}: {}", i, why.what());
      }
    }
    batch.enqueue();
  });
}

wpl_status wpl_enqueue_wait(wpl_request** request, int64_t timeout_us, wpl_stream stream) {
  return guarded("enqueue a wait", [&] {
    const Duration timeout = checked_timeout(timeout_us);
    if (required(request, "request") != nullptr) {
      Request& awaited = checked_request(*request);
      enqueue_wait(Port::to_enqueue_on(*awaited.comm), stream, awaited, timeout);
      *request = nullptr;
    }
  });
}

wpl_status wpl_group_create(wpl_comm* comm, const wpl_operation* operations, size_t count,
                            wpl_group** group) {
  return guarded("create a group", [&] {
    required(group, "group") = nullptr;
    if (count > WPL_MAX_GROUP_OPERATIONS) {
      throw Error(WPL_ERR_INVALID, "it has {} operations, and the limit is {}", count,
                  WPL_MAX_GROUP_OPERATIONS);
    }
    const std::vector<wpl_operation> given = checked_list(operations, count, "operations");
    const auto made = std::make_shared<Group>(Port::of(required(unwrap(comm), "comm")), given);
    made->port().adopt_group(made);
    *group = reinterpret_cast<wpl_group*>(made.get());
  });
}

void wpl_group_destroy(wpl_group* group) {
  auto* const gone = reinterpret_cast<Group*>(group);
  if (gone != nullptr && !gone->port().comm().is_inherited()) {
    gone->await_launches();
    gone->port().destroy_group(gone);
  }
}

wpl_status wpl_group_enqueue(wpl_group* group, uint64_t phases, wpl_stream stream) {
  return guarded("enqueue a group", [&] {
    required(reinterpret_cast<Group*>(group), "group").enqueue(phases, stream);
  });
}
