#include "core/tag/matching_lock.hpp"

#include "core/progress/waiter.hpp"

namespace wpl {
namespace {

/// Taking back waits for no peer, so it may outlast a timeout that was meant for one.
constexpr Duration kLeastPatience = std::chrono::seconds(1);

/// It is enough for taking back even on a GPU that ranks take turns on.
constexpr Duration kMoment = std::chrono::milliseconds(20);

}  // namespace

MatchingLock::MatchingLock(ProgressEngine& comm, int source, Briefly /*how*/)
    : lock_(std::in_place, comm) {
  has_matching_ = comm.state().offload == nullptr || try_take_back(comm, false, source, kMoment);
  if (!has_changed_) {
    lock_->changed_nothing();
  }
}

void MatchingLock::take_back(ProgressEngine& comm, bool is_send, int peer,
                             std::int64_t timeout_us) {
  const Duration timeout = std::max(
      timeout_us > 0 ? Duration(timeout_us) : comm.state().settings.timeout, kLeastPatience);
  if (!try_take_back(comm, is_send, peer, timeout)) {
    throw Error(WPL_ERR_TIMEOUT,
                "timed out after {}: the GPU has not handed back the messages that it matches",
                format_duration(timeout));
  }
}

bool MatchingLock::try_take_back(ProgressEngine& comm, bool is_send, int peer, Duration patience) {
  TagOffload& offload = *comm.state().offload;
  has_changed_ = comm.poll_hooks();  // What a kernel has already posted comes first.
  const auto is_back = [&] {
    const ProgressEngine::QuietLock comm_lock(comm);
    return offload.try_take_back(is_send, peer);
  };
  for (std::optional<Deadline> deadline; !offload.try_take_back(is_send, peer);) {
    deadline = deadline.value_or(Deadline(patience));
    lock_.reset();
    const bool is_late = wait_until(comm, deadline->left(), is_back).has_value();
    lock_.emplace(comm);
    if (is_late) {
      return false;
    }
  }
  return true;
}

void stop_offload(ProgressEngine& comm) noexcept {
  if (comm.progress_flags.always_driven.load()) {
    drive_until(comm, [&] {
      bool is_stopped = true;
      comm.or_abort([&] { is_stopped = comm.state().offload->try_stop(); });
      return is_stopped;
    });
  }
}

}  // namespace wpl
