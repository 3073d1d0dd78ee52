#include "core/tag/matching_lock.hpp"

#include "core/progress/waiter.hpp"

namespace wpl {
namespace {

/// Taking back waits for no peer, so it may outlast a timeout that was meant for one.
constexpr Duration kLeastPatience = std::chrono::seconds(1);

}  // namespace

void MatchingLock::take_back(ProgressEngine& comm, bool is_send, int peer,
                             std::int64_t timeout_us) {
  TagOffload& offload = *comm.state().offload;
  if (offload.try_take_back(is_send, peer)) [[likely]] {
    return;
  }
  const Duration timeout = timeout_us > 0 ? Duration(timeout_us) : comm.state().settings.timeout;
  const Deadline deadline(std::max(timeout, kLeastPatience));
  do {
    lock_.reset();
    const auto is_back = [&] {
      const ProgressEngine::QuietLock comm_lock(comm);
      return offload.try_take_back(is_send, peer);
    };
    if (wait_until(comm, deadline.left(), is_back)) {
      throw Error(WPL_ERR_TIMEOUT,
                  "timed out after {}: the GPU has not handed back the messages that it matches",
                  deadline.describe());
    }
    lock_.emplace(comm);
  } while (!offload.try_take_back(is_send, peer));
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
