#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "bootstrap/bootstrap.hpp"
#include "core/context.hpp"
#include "core/progress/engine.hpp"
#include "core/tag/path_query.hpp"

namespace wpl {

class Region;

struct Operation {
  bool is_send = false;
  Space space = kUserSpace;
  int peer = 0;
  std::uint64_t tag = 0;
  Buffer buffer;
  wpl_protocol protocol = WPL_PROTOCOL_AUTO;
  Queue* queue = nullptr;
  void* cookie = nullptr;
  bool detached = false;
};

/// Throws for WPL_ANY_TAG.
void check_send_tag(std::uint64_t tag);

/// One rank's end of a communicator. To its ProgressEngine, whose lock rule it follows, it adds
/// opening and closing, and the starting of operations.
class Comm final : public ProgressEngine {
 public:
  /// `flags` are those of wpl_comm_options.
  Comm(std::shared_ptr<Context> context, Bootstrap& bootstrap, std::uint64_t flags,
       const Deadline& deadline);
  ~Comm();

  // ---- The caller of these holds no comm lock --------------------------------------------------

  /// Must precede the destructor. Throws if sends that had ended may not have been delivered.
  /// The peers' errors give the `reason`, unless it is empty.
  void close(std::string_view reason = {});

  /// Ends all traffic as close() does, and throws as that does, but leaves the hooks open.
  void leave();

  /// Any thread may call it, even on a comm that is not thread-safe.
  void abort(std::string_view reason);

  /// Serves peers' one-sided operations on the region from now on, and returns its key.
  [[nodiscard]] RegionKey expose(Region& region);

  /// Makes a window, which the comm owns, from the keys of consecutive ranks.
  [[nodiscard]] Window& add_window(int first_rank, std::span<const RegionKey> keys);

  /// Only for a hook that is closing, when no other thread uses the comm.
  [[nodiscard]] bool has_windows() const noexcept { return protocols_.rma_engine.has_windows(); }

  /// Serializes the making of hooks and their parts. It is taken before the comm lock.
  [[nodiscard]] std::mutex& hook_mutex() noexcept { return hook_mutex_; }

  // ---- These are constant, and need no lock ----------------------------------------------------

  [[nodiscard]] int rank() const noexcept { return state().rank; }
  [[nodiscard]] int size() const noexcept { return state().size; }
  [[nodiscard]] std::uint64_t flags() const noexcept { return flags_; }
  [[nodiscard]] bool is_thread_safe() const noexcept {
    return (flags_ & WPL_COMM_THREAD_SAFE) != 0;
  }
  [[nodiscard]] bool is_crowded() const noexcept { return state().is_crowded; }
  [[nodiscard]] Context& context() const noexcept { return *context_; }
  [[nodiscard]] const std::shared_ptr<Context>& shared_context() const noexcept { return context_; }
  [[nodiscard]] bool is_in_this_process(int other) const noexcept {
    return state().is_in_this_process(other);
  }

  /// Throws unless `other` is one of the comm's ranks, or the wildcard where that `may_be_any`.
  void check_rank(int other, bool may_be_any) const;

  /// Whether this is a forked child's copy, which must leave the parent's rings alone.
  [[nodiscard]] bool is_inherited() const noexcept { return process_ != ::getpid(); }

  // ---- The rest need the comm lock -------------------------------------------------------------

  [[nodiscard]] RmaEngine& rma_engine() noexcept {
    assert_locked();
    return protocols_.rma_engine;
  }
  [[nodiscard]] Locator& locator() noexcept { return state().locator; }
  [[nodiscard]] Outbox& outbox() noexcept { return protocols_.outbox; }
  [[nodiscard]] Sender& sender() noexcept { return protocols_.sender; }
  [[nodiscard]] Receiver& receiver() noexcept { return protocols_.receiver; }
  [[nodiscard]] const Peer& peer(int other) const noexcept { return state().peer(other); }

  [[nodiscard]] const std::optional<Error>& aborted() const noexcept { return state().aborted(); }
  void check_not_aborted() const {
    if (aborted()) {
      throw Error(*aborted());
    }
  }

  /// Whether the application has called abort(), as opposed to the comm having failed.
  [[nodiscard]] bool was_told_to_abort() const noexcept { return was_told_to_abort_; }

  [[nodiscard]] Protocols::WorstLoss worst_loss() const noexcept { return protocols_.worst_loss(); }

  /// Sorted by peer, and then by path.
  [[nodiscard]] std::vector<wpl_counter> counters() const;

  /// Starts a send or a receive, or throws having started nothing. A detached request may have
  /// been released on return.
  Request& start(Operation operation);

  /// Starts a one-sided operation. Returns null if it is detached, or is done and has no queue.
  Request* start(RmaParams& params, Queue* queue, void* cookie, bool detached);

  /// The path that a send would take. Throws if the comm is aborted or the peer is lost.
  [[nodiscard]] PathQuery query_path(const Outgoing& message, bool to_gpu) const;

  /// Lets waits on the queue drive this comm. It must precede any request that names the queue.
  void join_queue(Queue& queue);

  /// Makes sure that we would hear of the loss of `source`, which may be the wildcard.
  void listen_to(int source) {
    assert_locked();
    protocols_.listen_to(source);
  }
  [[nodiscard]] bool is_listening_to(int source) const noexcept {
    return protocols_.is_listening_to(source);
  }

  /// Cuts the link to a peer at the next poll. Both ranks then find each other lost.
  void disconnect(int peer, const Error& fault) { protocols_.disconnect(peer, fault); }

  /// The message that a receive would match, if it has arrived. Throws if none ever can. The
  /// caller holds a MatchingLock, as it does to start a tagged message.
  [[nodiscard]] const IncomingMessage* probe(int source, std::uint64_t tag);

  /// Asks for a request to end early. Unlike withdraw(), it may wait for the peer to agree.
  void cancel(Request& request) noexcept {
    or_abort([&] { protocols_.cancel(request); });
  }

 private:
  void at_exit() noexcept override;
  [[nodiscard]] std::optional<Error> deliver_ended_sends() noexcept;
  void shut_down_in_good_order(const Error& why, std::string_view reason);
  [[nodiscard]] bool is_troubled() noexcept;
  void release_held_streams() noexcept;
  void close_hooks() noexcept;
  [[nodiscard]] std::optional<Error> unread_failure();
  void progress_earlier_sends(int dest) noexcept;
  void log_counters() const noexcept;

  const std::shared_ptr<Context> context_;
  const std::uint64_t flags_;
  const pid_t process_ = ::getpid();
  std::atomic<int> aborts_under_way_{0};
  bool was_told_to_abort_ = false;
  bool has_closed_hooks_ = false;
  std::optional<std::uint64_t> tag_probed_from_any_;  ///< Set by a probe, until the next receive.
  /// Made in advance, because closing must work when memory has run out.
  const Error destroyed_{WPL_ERR_ABORTED, "the comm was destroyed"};
  std::vector<std::shared_ptr<Queue>> queues_;
  std::mutex hook_mutex_;
};

}  // namespace wpl
