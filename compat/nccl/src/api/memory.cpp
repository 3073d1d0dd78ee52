// The entry points that allocate and register memory.
#include <map>

#include "gpu.hpp"
#include "group.hpp"

namespace warpline::nccl {
namespace {

struct Allocation {
  Region region;
  int gpu;
};

struct Allocations {
  std::mutex mutex;
  std::map<void*, Allocation> regions;
};

/// It is never destroyed, since CUDA may have shut down before the static objects are.
Allocations& allocations() {
  static Allocations& instance = *new Allocations;
  return instance;
}

void* add_buffer(Comm& comm, void* data, std::size_t bytes) {
  if (data == nullptr) {
    fail(ncclInvalidArgument, "the buffer is NULL");
  }
  const GpuScope scope(comm.gpu());
  return comm.registrations().add(comm.context(), data, bytes);
}

void make_window(Comm& comm, const void* buffer, const std::optional<Error>& cancellation) try {
  if (cancellation) {
    throw Error(*cancellation);
  }
  const GpuScope scope(comm.gpu());
  comm.registrations().make_window(buffer, comm.get());
  comm.registrations().destroy_retired_windows(comm.gpu());
} catch (...) {
  comm.registrations().remove(buffer);
  throw;
}

/// A peer's memory comes back only once our windows have stopped mapping it. That waits for
/// the GPU, as freeing does anyway, so it must not be done on another GPU.
void destroy_retired_windows(int gpu) {
  for (Handle* const handle : Handle::list_open()) {
    if (const Handle::Pin comm{*handle}; comm && comm->gpu() == gpu && !handle->is_inherited()) {
      comm->registrations().destroy_retired_windows(gpu);
    }
  }
}

ncclResult_t deregister(const char* call, ncclComm_t comm, const void* buffer) noexcept {
  return guarded(call, [&] {
    const Handle::Pin pinned = Handle::of(comm).pin();
    if (buffer != nullptr) {
      pinned->registrations().remove(buffer);
    }
  });
}

}  // namespace
}  // namespace warpline::nccl

using namespace warpline::nccl;

ncclResult_t ncclMemAlloc(void** data, std::size_t bytes) {
  return guarded(__func__, [&] {
    required(data, "the buffer's pointer") = nullptr;
    if (bytes == 0) {
      return;
    }
    const int gpu = current_gpu();
    const GpuScope scope(gpu);
    void* memory = nullptr;
    wpl_region* made = nullptr;
    check(wpl_region_allocate(Context::of_gpu(gpu, {})->get(), bytes, WPL_ALLOCATE_GPU, &memory,
                              &made));
    Region region(made);
    const std::lock_guard lock(allocations().mutex);
    allocations().regions.emplace(memory, Allocation{std::move(region), gpu});
    *data = memory;
  });
}

ncclResult_t ncclMemFree(void* data) {
  return guarded(__func__, [&] {
    std::unique_lock lock(allocations().mutex);
    const auto freed = allocations().regions.extract(data);
    lock.unlock();  // Freeing waits for the GPU.
    if (freed.empty() && data != nullptr) {
      fail(ncclInvalidArgument, data, " is not from ncclMemAlloc, or has been freed");
    }
    if (!freed.empty()) {
      destroy_retired_windows(freed.mapped().gpu);
    }
  });
}

ncclResult_t ncclCommRegister(ncclComm_t comm, void* data, std::size_t bytes, void** handle) {
  return guarded(__func__, [&] {
    required(handle, "the handle's pointer") = nullptr;
    const Handle::Pin pinned = Handle::of(comm).pin();
    if (bytes != 0) {
      *handle = add_buffer(*pinned, data, bytes);
    }
  });
}

ncclResult_t ncclCommDeregister(ncclComm_t comm, void* handle) {
  return deregister(__func__, comm, handle);
}

// The flags are promises and hints that only NCCL's own kernels need.
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* data, std::size_t bytes,
                                    ncclWindow_t* window, int /*flags*/) {
  return guarded_in_group(__func__, [&] {
    required(window, "the window's pointer") = nullptr;
    Handle& handle = Handle::of(comm);
    handle.pin()->check_running();
    void* const buffer = add_buffer(*handle.pin(), data, bytes);
    Group::run_before_launch({&handle, [&handle, buffer](const std::optional<Error>& cancellation) {
                                make_window(*handle.pin(), buffer, cancellation);
                              }});
    *window = static_cast<ncclWindow_t>(buffer);
  });
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window) {
  return deregister(__func__, comm, window);
}

ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t window, void** data) {
  return guarded(__func__, [&] {
    required(data, "the buffer's pointer") =
        Handle::of(comm).pin()->registrations().data_of(window);
  });
}
