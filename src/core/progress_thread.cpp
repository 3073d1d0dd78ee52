#include "core/progress_thread.hpp"

#include <algorithm>
#include <utility>

#include "core/comm.hpp"
#include "core/waiter.hpp"
#include "sys/thread.hpp"

namespace wpl {
namespace {

bool contains(const std::vector<Comm*>& comms, const Comm* comm) {
  return std::find(comms.begin(), comms.end(), comm) != comms.end();
}

/// Its owner is calling the library again, and will drive it.
bool is_reclaimed(const Comm& comm) {
  return comm.attendance.owner_seen.load() && !comm.attendance.event_driven.load() &&
         !comm.attendance.has_port.load();
}

}  // namespace

ProgressThread::~ProgressThread() {
  if (!thread_.joinable()) {
    return;
  }
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
    changed_ = true;
    sleeper_.wake();
  }
  thread_.join();
}

void ProgressThread::start() {
  thread_ = start_thread("warpline", [this] { run(); });
}

void ProgressThread::adopt(Comm& comm) {
  if (comm.attendance.adopted.load() && !is_reclaimed(comm)) {
    return;
  }
  const std::lock_guard lock(mutex_);
  if (!thread_.joinable()) {
    start();
  }
  if (!contains(wanted_, &comm)) {
    wanted_.push_back(&comm);
  }
  comm.attendance.owner_seen = false;
  comm.attendance.adopted = true;
  changed_ = true;
  sleeper_.wake();
}

void ProgressThread::forget(Comm& comm) noexcept {
  std::unique_lock lock(mutex_);
  if (std::erase(wanted_, &comm) != 0) {
    changed_ = true;
    sleeper_.wake();
  }
  served_changed_.wait(lock, [&] { return !contains(served_, &comm); });
}

void ProgressThread::add(Chore& chore) {
  const std::scoped_lock locks(mutex_, chores_mutex_);
  if (!thread_.joinable()) {
    start();
  }
  chores_.push_back(&chore);
  nudge();
}

void ProgressThread::remove(Chore& chore) noexcept {
  const std::lock_guard lock(chores_mutex_);
  std::erase(chores_, &chore);
  nudge();
}

void ProgressThread::nudge() noexcept {
  if (!nudged_.exchange(true)) {
    sleeper_.wake();
  }
}

void ProgressThread::run_chores(Waiter& waiter, bool events) {
  Waiter::Extra& extra = waiter.extra();
  events |= std::exchange(extra.ready, false);
  extra.fds.clear();
  extra.longest = kForever;
  const std::lock_guard lock(chores_mutex_);
  for (Chore* chore : chores_) {
    extra.longest = std::min(extra.longest, chore->run(events, extra.fds));
  }
}

void ProgressThread::run() noexcept {
  Guard::protect_this_thread();
  for (;;) {
    try {
      if (!take_up_wanted()) {
        return;
      }
      serve();
    } catch (const std::exception&) {  // Out of memory.
      note_shortage();
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
}

bool ProgressThread::take_up_wanted() {
  std::vector<Comm*> before;
  {
    const std::lock_guard lock(mutex_);
    changed_ = false;
    // Letting go allocates nothing, so that a comm can be destroyed when there is no memory.
    std::erase_if(served_, [&](Comm* comm) {
      return !contains(wanted_, comm) && (comm->gate().dismiss_guest(), true);
    });
    served_changed_.notify_all();
    if (stopping_) {
      return false;
    }
    before = wanted_;
    before.swap(served_);
  }
  for (Comm* comm : served_) {
    if (!contains(before, comm)) {
      comm->gate().admit_guest();
    }
  }
  return true;
}

void ProgressThread::serve() {
  Waiter waiter(served_, kForever, sleeper_, Role::kGuest);
  // While the comms keep the thread awake, nothing tells it of the chores' events.
  constexpr Duration kChorePeriod{200};
  Deadline chores_due(Duration::zero());
  while (!changed_.load()) {
    const bool unsure = nudged_.exchange(false) || (!waiter.sleeps_next() && chores_due.passed());
    if (unsure || waiter.sleeps_next()) {
      run_chores(waiter, unsure);
      chores_due = Deadline(kChorePeriod);
    }
    static_cast<void>(waiter.step());
    release_unneeded(waiter.is_about_to_sleep());
  }
}

void ProgressThread::release_unneeded(bool all_quiet) {
  for (Comm* comm : served_) {
    const auto is_unneeded = [&] {
      return is_reclaimed(*comm) ||
             (all_quiet && comm->requests().in_flight() == 0 && sleeping_callers.load() == 0 &&
              !comm->attendance.serves_peers.load() && !comm->attendance.has_port.load());
    };
    if (!is_unneeded()) {
      continue;
    }
    // Under both locks, so that whoever posts or adopts next either is seen here or sees the
    // release.
    Comm::Pass pass(*comm, Role::kGuest);
    pass.changed_nothing();
    const std::lock_guard lock(mutex_);
    if (is_unneeded()) {
      comm->attendance.adopted = false;
      std::erase(wanted_, comm);
      changed_ = true;
    }
  }
}

}  // namespace wpl
