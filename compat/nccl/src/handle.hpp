#pragma once

#include <sys/types.h>

#include <atomic>
#include <functional>
#include <utility>
#include <vector>

#include "comm.hpp"

namespace warpline::nccl {

/// What an ncclComm_t points to. It exists before its Comm, which a group or another thread may
/// make, and after it, so that one thread can abort a comm while others are in calls on it. A
/// handle is never freed, and is used again only after many others. Thread-safe.
///
///   kStarting  -> kOpen or kBroken, by start(); or kAbandoned, by try_claim()
///   kOpen      -> kClaimed, by try_claim()
///   kBroken    -> kFree, by try_claim()
///   kAbandoned -> kFree, by start()
///   kClaimed   -> kFree, by retire()
class Handle {
 public:
  /// Keeps the Comm from being closed. It is empty if the handle was not open.
  class Pin {
   public:
    // The count rises before the phase is read, and retire() follows the opposite order.
    explicit Pin(Handle& handle) noexcept : handle_(&handle) {
      handle.pins_.fetch_add(1);
      if (handle.phase_.load() != Phase::kOpen) [[unlikely]] {
        std::exchange(handle_, nullptr)->pins_.fetch_sub(1);
      }
    }
    Pin(Pin&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
    Pin& operator=(Pin&&) = delete;
    ~Pin() {
      if (handle_ != nullptr) {
        handle_->pins_.fetch_sub(1, std::memory_order_release);  // For the load in retire().
      }
    }

    explicit operator bool() const noexcept { return handle_ != nullptr; }
    [[nodiscard]] Handle* handle() const noexcept { return handle_; }
    Comm& operator*() const noexcept { return *handle_->comm_; }
    Comm* operator->() const noexcept { return handle_->comm_.get(); }

   private:
    Handle* handle_;
  };

  /// Returns a handle that is starting.
  [[nodiscard]] static Handle& create();

  [[nodiscard]] static Handle& of(ncclComm_t comm) {
    auto* const handle = reinterpret_cast<Handle*>(comm);
    if (handle == nullptr || handle->magic_ != kMagic) [[unlikely]] {
      fail(ncclInvalidArgument, "the comm is ", handle == nullptr ? "NULL" : "not this library's");
    }
    return *handle;
  }

  [[nodiscard]] static std::vector<Handle*> list_open();

  /// Waits until some handles are open, and returns them.
  [[nodiscard]] static std::vector<Handle*> await_open();

  [[nodiscard]] ncclComm_t as_comm() noexcept { return reinterpret_cast<ncclComm_t>(this); }

  /// Throws unless the handle is open.
  [[nodiscard]] Pin pin() {
    Pin pinned(*this);
    if (!pinned) [[unlikely]] {
      throw why_not_open();
    }
    return pinned;
  }

  /// Opens the handle with the comm that `make` returns. What that throws is kept, and thrown on.
  void start(const std::function<std::unique_ptr<Comm>()>& make);

  /// Returns the comm's failure, or ncclInProgress while it starts. Throws if it has been closed.
  [[nodiscard]] std::optional<Error> async_error();

  /// Takes the handle from the program. If it returns the comm, the caller must call retire().
  /// Throws if it has been taken before.
  [[nodiscard]] Comm* try_claim();

  /// Waits for the calls that are under way, and closes the comm. Throws as Comm::close() does.
  void retire();

  /// Whether this is a forked child's copy, which must leave the parent's comm alone.
  [[nodiscard]] bool is_inherited() const noexcept;

 private:
  enum class Phase { kFree, kStarting, kOpen, kBroken, kAbandoned, kClaimed };

  static constexpr std::uint64_t kMagic = 0x6c63636e2d6c7077;

  [[nodiscard]] Error why_not_open();
  void settle(std::unique_ptr<Comm> made, const std::optional<Error>& failure);
  void set_free();

  const std::uint64_t magic_ = kMagic;
  std::atomic<Phase> phase_{Phase::kFree};  ///< It changes under the mutex of all handles.
  std::atomic<unsigned> pins_{0};
  std::unique_ptr<Comm> comm_;
  std::optional<Error> start_failure_;  ///< It is set while the phase is kBroken.
  pid_t process_ = 0;
};

}  // namespace warpline::nccl
