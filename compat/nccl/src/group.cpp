#include "group.hpp"

#include <pthread.h>

#include <algorithm>
#include <new>
#include <utility>

#include "thread.hpp"

namespace warpline::nccl {
namespace {

/// The jobs of one handle.
struct Lane {
  void run(const std::optional<Error>& cancellation) noexcept {
    for (const Job& job : jobs) {
      try {
        job.run(cancellation);
      } catch (...) {
        failure = failure.value_or(current_error());
      }
    }
  }

  std::vector<Job> jobs;
  std::optional<Error> failure;
  std::thread thread;
};

std::vector<Lane> sort_into_lanes(std::vector<Job> jobs) {
  std::vector<Lane> lanes;
  for (Job& job : jobs) {
    const auto found = std::ranges::find(lanes, job.handle,
                                         [](const Lane& lane) { return lane.jobs.front().handle; });
    (found != lanes.end() ? *found : lanes.emplace_back()).jobs.push_back(std::move(job));
  }
  return lanes;
}

/// Returns the first failure. The caller's thread takes the first lane, and any that gets no
/// thread.
std::optional<Error> run_jobs(std::vector<Job> jobs, std::optional<Error> cancellation) {
  std::vector<Lane> lanes = sort_into_lanes(std::move(jobs));
  try {
    for (std::size_t i = 1; i < lanes.size() && !cancellation; ++i) {
      lanes[i].thread = start_thread("warpline-group", [&lane = lanes[i]] { lane.run({}); });
    }
  } catch (const std::exception& error) {
    cancellation = Error(ncclSystemError, concatenate("cannot start a thread: ", error.what()));
  }
  std::optional<Error> failure;
  for (Lane& lane : lanes) {
    lane.thread.joinable() ? lane.thread.join() : lane.run(cancellation);
    failure = failure ? failure : lane.failure;
  }
  return failure;
}

}  // namespace

// The destructors of thread-local and static objects may still make calls. So the group goes with
// the thread's keys, which outlast the former, and which the main thread never destroys.
Group& Group::own() noexcept {
  alignas(Group) thread_local std::byte storage[sizeof(Group)];
  thread_local Group* group = nullptr;
  if (group == nullptr) [[unlikely]] {
    static const std::optional<pthread_key_t> kKey = [] {
      pthread_key_t key{};
      const auto destroy = [](void* /*group*/) { std::exchange(group, nullptr)->~Group(); };
      return ::pthread_key_create(&key, destroy) == 0 ? std::optional(key) : std::nullopt;
    }();
    group = new (storage) Group;
    if (kKey) {
      ::pthread_setspecific(*kKey, group);
    }
  }
  return *group;
}

void Group::end() {
  if (depth == 0) {
    fail(ncclInvalidUsage, "no group is open on this thread");
  }
  Group& group = own();
  if (--depth == 0) {
    group.finish();
  } else if (group.failure_) {
    throw Error(*group.failure_);
  }
}

void Group::end_without_launch() noexcept {
  try {
    end();
  } catch (const std::exception&) {  // The caller reports why the group has been spoilt.
  }
}

void Group::spoil(const Error& why) noexcept {
  if (is_open() && !own().failure_) {
    own().failure_ = why;
  }
}

void Group::run_before_launch(Job job) {
  is_open() ? own().before_launch_.push_back(std::move(job)) : job.run({});
}

void Group::run_after_launch(Job job) {
  is_open() ? own().after_launch_.push_back(std::move(job)) : job.run({});
}

void Group::finish() {
  if (!failure_ && before_launch_.empty() && after_launch_.empty()) [[likely]] {
    return batch_.launch();
  }
  std::optional<Error> failure = std::exchange(failure_, {});
  const std::optional<Error> making = run_jobs(std::exchange(before_launch_, {}), failure);
  failure = failure ? failure : making;
  try {
    failure ? batch_.clear() : batch_.launch();
  } catch (...) {
    failure = current_error();
  }
  const std::optional<Error> closing = run_jobs(std::exchange(after_launch_, {}), {});
  if (failure || closing) {
    throw Error(failure ? *failure : *closing);
  }
}

}  // namespace warpline::nccl
