#pragma once

#include <atomic>
#include <deque>
#include <functional>

#include "aside.hpp"
#include "deadline.hpp"
#include "errors.hpp"
#include "operation.hpp"

namespace binding {

/// A thread-safe comm, which any thread may close at any time. The GIL guards its members.
///
/// The handles of its requests, windows and channels go when it is closed. So they are used only
/// inside `call`, or straight after `require_open`, with no Python code between.
class Comm {
 public:
  explicit Comm(wpl_comm* handle);
  Comm(const Comm&) = delete;
  Comm& operator=(const Comm&) = delete;
  ~Comm();

  [[nodiscard]] wpl_comm* handle() const { return handle_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] bool is_open() const { return state_ == State::kOpen; }

  /// When it raises Error, the library has let go of all the comm's buffers.
  void require_open() {
    if (!is_open()) [[unlikely]] {
      refuse_use();
    }
  }

  /// If a signal handler raises, the closing goes on in the background.
  void close();
  static void close_all_at_exit();
  static void after_fork_in_child() noexcept;

  /// Calls the library, without the GIL unless the call `is_quick`.
  template <class Call>
  wpl_status call(Call function, bool is_quick = false) {
    require_open();
    if (is_quick) {
      return function();
    }
    ++callers_;
    const wpl_status status = without_gil(function);
    --callers_;
    return status;
  }

  /// For a wait that cannot be resumed. If a signal handler raises, the comm is aborted.
  void call_aside(const std::function<wpl_status()>& function);

  [[nodiscard]] Deadline deadline(std::int64_t timeout_us) const {
    return Deadline(timeout_us < 0 ? default_timeout_us_ : timeout_us);
  }

  /// Repeats `step(slice_us)`, a wait that changes nothing when it times out.
  template <class Step>
  void wait(const Deadline& until, Step step) {
    for (;;) {
      const wpl_status status = call([&] { return step(until.next_slice_us()); });
      if (status != WPL_ERR_TIMEOUT) {
        return check(status);
      }
      if (until.passed()) {
        until.expire(wpl_last_error());
      }
      handle_signals();
    }
  }

  /// Waits for the operation of a blocking call. The library lets go of it even if this throws.
  void finish(Operation& operation, std::int64_t timeout_us) {
    if (operation.handle != nullptr) {
      finish_slowly(operation, timeout_us);
    }
    if (!orphans_.empty()) [[unlikely]] {
      release_orphans();
    }
  }

  /// For a call that does not block.
  [[nodiscard]] std::unique_ptr<Operation> make_operation();

  /// Keeps an operation whose request was dropped, until it ends.
  void adopt(std::unique_ptr<Operation> orphan);

  /// For a comm that is no longer open: keeps `memory` until the library has let go of it.
  void keep_until_closed(nb::object memory);

  /// Keeps an operation that has been enqueued, until the stream has passed it.
  void hold(std::unique_ptr<Operation> operation, wpl_stream stream);
  void enqueue(std::unique_ptr<Operation> operation, wpl_operation described, wpl_stream stream);
  void release_what_streams_have_passed();

  /// For event loops: readable when `take_ended` has the cookies of some operations.
  [[nodiscard]] int queue_fd() const { return queue_fd_; }
  [[nodiscard]] nb::list take_ended();

  /// Fails this rank's next collective, of the host's or of a stream's, on the others too.
  void forfeit(const Stream& stream);

  /// Runs `prepare`. If that throws, it forfeits.
  template <class Prepare>
  auto or_forfeit(const Stream& stream, Prepare prepare) {
    try {
      return prepare();
    } catch (...) {
      forfeit(stream);
      throw;
    }
  }

 private:
  enum class State { kOpen, kClosing, kClosed, kInherited };

  [[noreturn]] void refuse_use();
  void begin_closing();
  /// Waits for up to a slice.
  [[nodiscard]] bool is_still_closing();
  void wait_until_closed();
  void finish_slowly(Operation& operation, std::int64_t timeout_us);
  [[nodiscard]] bool arrived_after_all(Operation& receive);
  void release_orphans();
  void name_queue_in(Operation& operation);

  wpl_comm* handle_;
  int rank_;
  int size_;
  State state_ = State::kOpen;
  std::atomic<int> callers_{0};  ///< Threads that are in the library without the GIL,
  std::atomic<int> asides_{0};   ///< and calls on threads of their own, which count themselves out.
  std::optional<Aside> closer_;  ///< From when closing begins until close() has its outcome.
  nb::object self_;              ///< While it is closing, since `closer_` uses it.
  bool was_given_up_ = false;    ///< Ctrl-C has ended a close(), so exiting does not wait for it.
  std::int64_t default_timeout_us_ = WPL_DEFAULT_TIMEOUT;
  std::deque<std::unique_ptr<Operation>> orphans_;
  nb::object holder_;  ///< A warpline._cuda.Holder.
  wpl_queue* queue_ = nullptr;
  int queue_fd_ = -1;
  std::uintptr_t cookies_ = 0;
};

}  // namespace binding
