#include "transport/verbs/qp_connector.hpp"

#include <algorithm>

#include "sys/thread.hpp"

namespace wpl::verbs {
namespace {

/// Each peer that does not answer occupies two threads. With more than eight such peers, a new
/// connection waits until one of their attempts has ended.
constexpr std::size_t kMostConnectorThreads = 16;

}  // namespace

QpConnector::~QpConnector() {
  {
    const std::lock_guard lock(mutex_);
    is_stopping_ = true;
  }
  changed_.notify_all();
  for (Worker& worker : workers_) {
    worker.thread.join();
  }
}

void QpConnector::start(Job job, Duration patience) {
  const std::lock_guard lock(mutex_);
  join_ended_workers();
  if (workers_.size() <= waiting_.size() + running_.size() &&
      workers_.size() < kMostConnectorThreads) {
    add_worker();
  }
  // First attempts go ahead of repeated ones, which are likely to block again.
  waiting_.push_front({std::move(job), Deadline(patience)});
  changed_.notify_one();
}

void QpConnector::add_worker() {
  std::list<Worker> added(1);
  try {
    Worker* const worker = &added.front();
    worker->thread = start_thread("warpline-route", [this, worker] { work(*worker); });
    workers_.splice(workers_.end(), added);
  } catch (const std::system_error& error) {
    if (workers_.empty()) {
      throw Error(WPL_ERR_RESOURCE, "cannot start a thread: {}; see ulimit -u", error.what());
    }
  }
}

// A worker marks its end under the lock, and does not take the lock again.
void QpConnector::join_ended_workers() noexcept {
  workers_.remove_if([](Worker& worker) {
    if (worker.has_ended) {
      worker.thread.join();
    }
    return worker.has_ended;
  });
}

void QpConnector::cancel(const QpId& id) noexcept {
  const auto matches = [&](const Entry& entry) { return entry.job.id == id; };
  const std::lock_guard lock(mutex_);
  waiting_.remove_if(matches);
  ended_.remove_if(matches);
  for (Entry& entry : running_) {
    entry.is_cancelled |= matches(entry);
  }
}

std::optional<QpConnector::Job> QpConnector::take_ended() noexcept {
  const std::lock_guard lock(mutex_);
  join_ended_workers();
  if (ended_.empty()) {
    return std::nullopt;
  }
  Job job = std::move(ended_.front().job);
  ended_.pop_front();
  return job;
}

void QpConnector::work(Worker& self) noexcept {
  std::unique_lock lock(mutex_);
  while (!is_stopping_ && !waiting_.empty()) {
    const auto entry = waiting_.begin();
    if (!entry->next_attempt.passed()) {
      changed_.wait_for(lock, entry->next_attempt.left());
      continue;
    }
    running_.splice(running_.end(), waiting_, entry);
    lock.unlock();
    const bool has_ended = try_finish(*entry);
    lock.lock();
    if (entry->is_cancelled) {
      running_.erase(entry);
    } else if (has_ended) {
      ended_.splice(ended_.end(), running_, entry);
      async_tasks_.nudge();
    } else {
      entry->next_attempt = Deadline(QueuePair::kConnectPause);
      waiting_.splice(waiting_.end(), running_, entry);
    }
  }
  self.has_ended = true;
}

bool QpConnector::try_finish(Entry& entry) const noexcept {
  try {
    return entry.job.qp->try_connect(entry.job.address, settings_, entry.give_up);
  } catch (...) {
    entry.job.failure = current_error();
    return true;
  }
}

}  // namespace wpl::verbs
