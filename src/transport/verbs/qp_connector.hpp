#pragma once

#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "base/error.hpp"
#include "transport/async_task.hpp"
#include "transport/verbs/queue_pair.hpp"

namespace wpl::verbs {

/// Takes a link's QPs to RTS on short-lived threads. It is thread-safe.
///
/// On RoCE the kernel resolves the peer's MAC address within the step to RTR, and blocks for a
/// second before it gives up. That must hold up neither the progress thread nor other connections.
/// A step that times out is repeated until the job's patience has run out.
///
/// The connector owns a QP while it connects it. The peer posts nothing before our kReady, so it
/// does no harm that a cancelled QP lives until its step has returned.
class QpConnector {
 public:
  struct QpId {
    int peer;
    std::uint32_t epoch;  ///< The epoch of an RMA QP, or 0 for the QP that carries frames.
    QpName name;

    friend bool operator==(const QpId&, const QpId&) = default;
  };
  struct Job {
    QpId id;
    std::unique_ptr<QueuePair> qp;
    QpAddress address;  ///< The address of the peer's QP.
    std::optional<Error> failure = {};
  };

  /// The connector nudges `async_tasks` whenever a job has ended.
  QpConnector(const Settings& settings, AsyncTaskRunner& async_tasks)
      : settings_(settings), async_tasks_(async_tasks) {}
  QpConnector(const QpConnector&) = delete;
  QpConnector& operator=(const QpConnector&) = delete;
  /// Waits for the steps that are in the kernel.
  ~QpConnector();

  /// Throws if no thread runs and none can be started.
  void start(Job job, Duration patience);

  /// Drops a job and its QP, if there is such a job.
  void cancel(const QpId& id) noexcept;

  /// Returns a job whose QP is connected or has failed to connect, if there is one.
  [[nodiscard]] std::optional<Job> take_ended() noexcept;

 private:
  struct Entry {
    Job job;
    Deadline give_up;
    Deadline next_attempt{Duration::zero()};
    bool is_cancelled = false;
  };
  struct Worker {
    std::thread thread;
    bool has_ended = false;
  };

  void add_worker();
  void join_ended_workers() noexcept;
  void work(Worker& self) noexcept;
  [[nodiscard]] bool try_finish(Entry& entry) const noexcept;

  const Settings& settings_;
  AsyncTaskRunner& async_tasks_;
  std::mutex mutex_;
  std::condition_variable changed_;
  /// Entries move between these lists by splicing, so a worker never allocates.
  std::list<Entry> waiting_;
  std::list<Entry> running_;
  std::list<Entry> ended_;
  std::list<Worker> workers_;
  bool is_stopping_ = false;
};

}  // namespace wpl::verbs
