#include "handle.hpp"

#include <unistd.h>

#include <condition_variable>
#include <deque>
#include <thread>

namespace warpline::nccl {
namespace {

/// So many handles are free before the oldest is used again. Until then, a call on a comm that has
/// been destroyed gets an error.
constexpr std::size_t kLeastFreeHandles = 1024;

struct Handles {
  std::mutex mutex;
  std::condition_variable opened;
  std::deque<Handle> all;
  std::deque<Handle*> free;
  std::vector<Handle*> open;
};

/// It is never destroyed, since programs destroy comms in the destructors of static objects.
Handles& handles() {
  static Handles& instance = *new Handles;
  return instance;
}

Error closed_error() { return {ncclInvalidArgument, "the comm has been destroyed or aborted"}; }

}  // namespace

Handle& Handle::create() {
  const std::lock_guard lock(handles().mutex);
  if (handles().free.size() <= kLeastFreeHandles) {
    handles().free.push_front(&handles().all.emplace_back());
  }
  Handle& handle = *handles().free.front();
  handles().free.pop_front();
  handle.process_ = ::getpid();
  handle.phase_ = Phase::kStarting;
  return handle;
}

std::vector<Handle*> Handle::list_open() {
  const std::lock_guard lock(handles().mutex);
  return handles().open;
}

std::vector<Handle*> Handle::await_open() {
  std::unique_lock lock(handles().mutex);
  handles().opened.wait(lock, [] { return !handles().open.empty(); });
  return handles().open;
}

bool Handle::is_inherited() const noexcept { return process_ != ::getpid(); }

void Handle::start(const std::function<std::unique_ptr<Comm>()>& make) {
  std::unique_ptr<Comm> made;
  try {
    made = phase_ != Phase::kAbandoned ? make() : nullptr;
  } catch (...) {
    settle(nullptr, current_error());
    throw;
  }
  settle(std::move(made), std::nullopt);
}

void Handle::settle(std::unique_ptr<Comm> made, const std::optional<Error>& failure) {
  std::unique_lock lock(handles().mutex);
  if (phase_ == Phase::kAbandoned) {
    set_free();
    lock.unlock();
    if (made) {
      made->revoke("ncclCommAbort");
    }
  } else if (failure) {
    start_failure_ = failure;
    phase_ = Phase::kBroken;
  } else {
    handles().open.push_back(this);
    comm_ = std::move(made);
    phase_ = Phase::kOpen;
    handles().opened.notify_all();
  }
}

// A handle that is open by now was starting when the caller looked.
Error Handle::why_not_open() {
  const std::lock_guard lock(handles().mutex);
  if (phase_ == Phase::kStarting || phase_ == Phase::kOpen) {
    return {ncclInvalidArgument,
            "the comm is not ready; end the group that makes it, or wait until "
            "ncclCommGetAsyncError gives ncclSuccess"};
  }
  return start_failure_.value_or(closed_error());
}

std::optional<Error> Handle::async_error() {
  if (const Pin comm{*this}) {
    return comm->poll();
  }
  const std::lock_guard lock(handles().mutex);
  if (phase_ == Phase::kStarting || phase_ == Phase::kOpen) {
    return Error(ncclInProgress, "");
  }
  if (phase_ != Phase::kBroken) {
    throw closed_error();
  }
  return start_failure_;
}

Comm* Handle::try_claim() {
  const std::lock_guard lock(handles().mutex);
  switch (phase_) {
    case Phase::kOpen:
      phase_ = Phase::kClaimed;
      std::erase(handles().open, this);
      return comm_.get();
    case Phase::kStarting:
      phase_ = Phase::kAbandoned;
      return nullptr;
    case Phase::kBroken:
      set_free();
      return nullptr;
    default:
      throw closed_error();
  }
}

void Handle::retire() {
  constexpr std::chrono::microseconds kSleep{50};
  while (pins_.load() != 0) {
    std::this_thread::sleep_for(kSleep);
  }
  const std::unique_ptr<Comm> comm = std::move(comm_);
  {
    const std::lock_guard lock(handles().mutex);
    set_free();
  }
  comm->close();
}

// The caller holds the mutex.
void Handle::set_free() {
  phase_ = Phase::kFree;
  start_failure_.reset();
  handles().free.push_back(this);
}

}  // namespace warpline::nccl
