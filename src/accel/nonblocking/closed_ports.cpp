#include "accel/nonblocking/closed_ports.hpp"

#include <algorithm>

namespace wpl {

void ClosedPorts::add(Entry entry) {
  auto added = std::make_shared<const Entry>(std::move(entry));
  const std::lock_guard lock(mutex_);
  entries_.push_back(std::move(added));
}

bool ClosedPorts::have_live_graphs() noexcept {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(entries_, [](const auto& entry) {
    return !std::ranges::all_of(entry->graphs, &std::weak_ptr<void>::expired);
  });
}

void ClosedPorts::report_failures() noexcept {
  const std::lock_guard lock(mutex_);
  for (const auto& entry : entries_) {
    entry->report_failure();
  }
}

// An entry stays listed until its wait has ended, so that a second thread waits too.
void ClosedPorts::await_all() noexcept {
  for (;;) {
    std::unique_lock lock(mutex_);
    if (entries_.empty()) {
      return;
    }
    const std::shared_ptr<const Entry> oldest = entries_.front();
    lock.unlock();
    oldest->launcher.synchronize_to_free();
    oldest->report_failure();
    lock.lock();
    std::erase(entries_, oldest);
    lock.unlock();
  }
}

}  // namespace wpl
