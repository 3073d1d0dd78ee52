#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <optional>
#include <span>

#include "context.hpp"
#include "reductions.hpp"
#include "registrations.hpp"

namespace warpline::nccl {

struct CommDeleter {
  /// The caller has reported any failure already.
  void operator()(wpl_comm* comm) const noexcept { wpl_comm_destroy(comm); }
};
using OwnedComm = std::unique_ptr<wpl_comm, CommDeleter>;

/// One rank's end of an NCCL communicator: a Warpline comm whose port is open on one GPU.
///
/// An operation that fails on the GPU holds its stream, and the comm then stays failed until it is
/// aborted. A peer that dies, or that aborts in trouble, fails the comm at once. One that leaves in
/// good order is no failure until an operation needs it, since the ranks of a job end at different
/// times. Members may be called from any thread, except reductions().
class Comm {
 public:
  using Clock = std::chrono::steady_clock;

  /// These three wait for the other ranks. A split without a color returns null.
  [[nodiscard]] static std::unique_ptr<Comm> join(const ncclUniqueId& id, int rank, int size,
                                                  int gpu, const Config& config);
  [[nodiscard]] std::unique_ptr<Comm> split(int color, int key, const Config& config);
  /// `members` are the ranks that remain, in order. The others take no part.
  [[nodiscard]] std::unique_ptr<Comm> shrink(std::span<const int> members, bool revokes,
                                             const Config& config);

  /// The calling thread's GPU must be `gpu`.
  Comm(std::shared_ptr<Context> context, OwnedComm comm, int gpu, Config config);

  [[nodiscard]] wpl_comm* get() const noexcept { return comm_.get(); }
  [[nodiscard]] wpl_context* context() const noexcept { return context_->get(); }
  [[nodiscard]] int rank() const noexcept { return rank_; }
  [[nodiscard]] int size() const noexcept { return size_; }
  [[nodiscard]] int gpu() const noexcept { return gpu_; }
  [[nodiscard]] std::uint32_t max_sms() const noexcept { return max_sms_; }
  [[nodiscard]] const Config& config() const noexcept { return config_; }
  [[nodiscard]] Reductions& reductions() noexcept { return reductions_; }
  [[nodiscard]] Registrations& registrations() noexcept { return registrations_; }

  /// Throws the comm's failure, or that it takes no more operations.
  void check_running() {
    if (state_.load(std::memory_order_relaxed) != State::kRunning) [[unlikely]] {
      throw_not_running();
    }
  }

  /// Asks the port, and returns the comm's failure if it has one.
  [[nodiscard]] std::optional<Error> poll() { return read_port(WPL_PORT_POLL); }

  /// The same, but first waits until the comm's operations have ended or one has failed.
  [[nodiscard]] std::optional<Error> flush() { return read_port(WPL_PORT_FLUSH); }

  /// Fails the comm for a call that Warpline has refused, and that therefore also fails in its
  /// place on the GPU. Returns the comm's earlier failure, if it has one.
  [[nodiscard]] std::optional<Error> note_refusal(const Error& refusal);

  /// Returns why the process must end, if the program has let a stream be held for too long.
  [[nodiscard]] std::optional<std::string> overdue_failure(Clock::time_point now);

  /// Waits for the operations that have been enqueued, and refuses later ones. Throws the failure.
  void finalize();

  /// The same, and then tells the peers that this rank has gone in good order, however it ends.
  void finalize_and_leave();

  /// Ends the operations, releases their streams and refuses later ones. It clears the failure.
  void revoke(const char* reason) noexcept;

  /// Closes the comm, which nothing may use afterwards. Throws if ended sends may have been lost.
  void close();

 private:
  /// kRunning leads to each of the others, kPeerLost to kFailed, and every state to kRevoked.
  enum class State {
    kRunning,
    kPeerLost,  ///< New operations are refused, but none has failed, and so no stream is held.
    kFailed,
    kFinalized,
    kRevoked
  };

  [[nodiscard]] bool may_run_operations() const noexcept { return state_ <= State::kPeerLost; }

  [[noreturn]] void throw_not_running();
  [[nodiscard]] std::optional<Error> read_port(std::uint64_t flags);
  void check_peers();
  void note_failure(const Error& failure);
  /// Writes the failure to stderr, unless one has been written. The caller holds the mutex.
  void announce_failure(const char* what_is_held);
  [[nodiscard]] ncclUniqueId agree_on_id(std::span<const int> members);
  void set_revoked() noexcept;

  const std::shared_ptr<Context> context_;
  Registrations registrations_;
  OwnedComm comm_;
  const int rank_;
  const int size_;
  const int gpu_;
  const Config config_;
  const std::uint32_t max_sms_;
  const std::optional<std::chrono::microseconds> abort_timeout_;
  Reductions reductions_;

  std::mutex mutex_;  ///< It guards the changes of `state_`, and the members below.
  std::atomic<State> state_{State::kRunning};
  std::optional<Error> failure_;  ///< It is set while the state is kPeerLost or kFailed.
  Clock::time_point failed_at_;   ///< It is when the state became kFailed.
  bool has_announced_ = false;
};

}  // namespace warpline::nccl
