// The entry points that end a comm. As in NCCL, they all accept NULL.
#include "group.hpp"

namespace warpline::nccl {
namespace {

/// Returns null if there is nothing to end.
Handle* handle_to_end(ncclComm_t comm) {
  return comm != nullptr && !Handle::of(comm).is_inherited() ? &Handle::of(comm) : nullptr;
}

/// The comm is only claimed after its operations have ended, so that another thread can still abort
/// it if they never do. That thread then closes it.
void destroy_comm(Handle& handle) {
  std::optional<Error> failure;
  bool was_open = false;
  try {
    if (const Handle::Pin comm{handle}) {
      was_open = true;
      comm->finalize();
    }
  } catch (const Error& error) {
    failure = error;
  }
  Comm* claimed = nullptr;
  try {
    claimed = handle.try_claim();
  } catch (const Error&) {
    if (!was_open) {
      throw;
    }
  }
  if (claimed != nullptr) {
    if (failure) {
      claimed->revoke(failure->what());
    }
    handle.retire();
  }
  if (failure) {
    throw Error(*failure);
  }
}

}  // namespace
}  // namespace warpline::nccl

using namespace warpline::nccl;

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return guarded(__func__, [&] {
    if (Handle* const handle = handle_to_end(comm)) {
      Group::run_after_launch(
          {handle, [handle](const auto&) { handle->pin()->finalize_and_leave(); }});
    }
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  return guarded(__func__, [&] {
    if (Handle* const handle = handle_to_end(comm)) {
      Group::run_after_launch({handle, [handle](const auto&) { destroy_comm(*handle); }});
    }
  });
}

// Closing waits for the comm's kernels, which may be behind another comm's on their stream. So a
// group aborts all its comms before it closes any.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  return guarded(__func__, [&] {
    Handle* const handle = handle_to_end(comm);
    if (Comm* const claimed = handle != nullptr ? handle->try_claim() : nullptr) {
      claimed->revoke("ncclCommAbort");
      Group::run_after_launch({handle, [handle](const auto&) { handle->retire(); }});
    }
  });
}

ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags) {
  return guarded(__func__, [&] {
    if (flags != 0) {
      fail(ncclInvalidArgument, "there are unknown flags in ", flags);
    }
    if (Handle* const handle = handle_to_end(comm)) {
      handle->pin()->revoke("ncclCommRevoke");
    }
  });
}
