#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <map>

#include "aside.hpp"
#include "deadline.hpp"
#include "errors.hpp"
#include "operation.hpp"
#include "unwatched_sends.hpp"

namespace binding {

class Request;

/// A thread-safe comm, which any thread may close at any time. The GIL guards its members.
///
/// The handles of its requests, windows, channels and groups go when it is closed. So they are used
/// only inside `call`, or straight after `require_open`, with no Python code between.
class Comm {
 public:
  /// What the peers are told of a failure that has made this rank close its comm, if one has.
  using Reason = std::optional<std::string>;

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

  /// Finishes the unwatched sends, closes, and raises what has been lost. If a signal handler
  /// raises, the closing goes on in the background.
  void close();

  /// As close(), but losses go to stderr and the exit status. With a reason it does not wait for
  /// the unwatched sends, and counts them as lost.
  void close_unchecked(const Reason& reason);

  /// Returns at once unless the comm is closing.
  void wait_until_closed();

  static void close_all_at_exit(const Reason& reason);
  static void after_fork_in_child() noexcept;

  /// Does nothing unless the comm is open.
  void abort(const char* reason);

  /// Keeps the comm from being closed, for a call to the library that call() cannot make. It must
  /// not span any Python code.
  class Caller {
   public:
    explicit Caller(Comm& comm) : comm_(comm) {
      comm.require_open();
      ++comm.callers_;
    }
    Caller(const Caller&) = delete;
    Caller& operator=(const Caller&) = delete;
    ~Caller() { --comm_.callers_; }

   private:
    Comm& comm_;
  };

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

  /// Waits for the operation of a blocking call. The library lets go of it even if this throws, and
  /// then a receive has taken no message.
  void finish(Operation& operation, std::int64_t timeout_us) {
    if (operation.is_active()) {
      finish_slowly(operation, timeout_us);
    } else if (!orphans_.empty()) [[unlikely]] {
      release_orphans();
    }
  }

  /// Ends an operation that its caller has given up, and takes back what a receive or a collective
  /// has done. The comm must be open.
  void undo(Operation& operation);

  /// The count of waits that have raised, by which a dropped request tells whether it was left
  /// behind by an exception.
  [[nodiscard]] std::uint64_t failed_waits() const { return failed_waits_; }
  void count_failed_wait() { ++failed_waits_; }

  /// Says whether the program is looking for the outcome of an operation in flight.
  void set_watched(Operation& operation, bool is_watched);

  /// The receives that have been tested or waited for, and have not given their outcome.
  [[nodiscard]] std::map<Operation::Pattern, Request*>& tried_receives() { return tried_receives_; }

  /// For a call that does not block.
  [[nodiscard]] std::unique_ptr<Operation> make_operation();

  /// Keeps an operation whose request was dropped, until it ends.
  void adopt(std::unique_ptr<Operation> orphan);

  /// For a comm that is no longer open: keeps `memory` until the library has let go of it.
  void keep_until_closed(nb::object memory);

  /// Returns the warpline._streams.Port. If the port is not open, this opens it on the GPU that has
  /// the memory or the stream, or else on the current one.
  nb::object open_port(wpl_stream stream = nullptr, const void* gpu_memory = nullptr);

  /// Begins a call whose `stream=` argument has that handle.
  [[nodiscard]] StreamCall begin_on(nb::handle stream, wpl_stream handle);
  [[nodiscard]] Stream to_stream(nb::handle stream) {
    return stream.is_none() ? Stream() : begin_on(stream, handle_of_stream(stream));
  }

  /// Raises if the library has refused to enqueue, as it does while the port has a failure.
  void check_enqueued(wpl_status status);

  /// Keeps an operation that has been enqueued, for as long as its stream or graph may run it.
  enum class Enqueued { kByItsCall, kInBatch };
  void hold(std::unique_ptr<Operation> operation, const StreamCall& stream,
            Enqueued how = Enqueued::kByItsCall);

  /// For what the GPU may use for an unknown time. The comm must be open.
  void hold_until_closed(nb::object held) { held_until_closed_.push_back(std::move(held)); }

  void check_port();
  void synchronize_port();

  /// For event loops: readable when `take_ended` has the cookies of some operations.
  [[nodiscard]] int queue_fd() const { return queue_fd_; }
  [[nodiscard]] nb::list take_ended();

  /// Fails this rank's next collective, of the host's or of a stream's, on the others too. In a
  /// batch, that of a stream fails when the batch ends.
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
  void begin_closing(const Reason& reason);
  void close_handle(const Reason& reason);
  /// Waits for up to a slice.
  [[nodiscard]] bool is_still_closing();
  void close_and_wait(const Reason& reason);
  void report_losses() noexcept;
  /// A failure that the program has been given as an exception is not an unheard one.
  void forget_raised_port_failure();
  void finish_slowly(Operation& operation, std::int64_t timeout_us);
  /// Returns when the operation has ended, with the timeout's text if the deadline came first.
  [[nodiscard]] std::optional<std::string> await_or_withdraw(Operation& operation,
                                                             const Deadline& until);
  void release_orphans();
  void name_queue_in(Operation& operation);

  wpl_comm* handle_;
  int rank_;
  int size_;
  State state_ = State::kOpen;
  std::atomic<int> callers_{0};  ///< Threads that are in the library without the GIL,
  std::atomic<int> asides_{0};   ///< and calls on threads of their own, which count themselves out.
  std::optional<Aside> closer_;  ///< The thread that closes it, while it does.
  nb::object self_;              ///< While it is closing, since `closer_` uses it.
  bool was_given_up_ = false;    ///< Ctrl-C has ended a close(), so exiting does not wait for it.
  std::int64_t default_timeout_us_ = WPL_DEFAULT_TIMEOUT;
  std::int64_t linger_us_ = 0;  ///< How long closing waits for the unwatched sends.
  std::uint64_t failed_waits_ = 0;
  std::deque<std::unique_ptr<Operation>> orphans_;
  std::map<Operation::Pattern, Request*> tried_receives_;
  // While the comm is closing, these two belong to `closer_`.
  UnwatchedSends unwatched_sends_;
  Losses losses_;
  nb::object port_;                            ///< A warpline._streams.Port, once the port is open.
  std::vector<nb::object> held_until_closed_;  ///< What is enqueued, and `port_` does not hold.
  bool has_raised_port_failure_ = false;
  wpl_queue* queue_ = nullptr;
  int queue_fd_ = -1;
  std::uintptr_t cookies_ = 0;
};

}  // namespace binding
