// How the connections of a VerbsLink end.
#include "transport/verbs/link.hpp"

namespace wpl::verbs {

void VerbsLink::report_loss(Connection& lost) {
  std::unique_lock lock(mutex_);
  retire(lost);
  const Error cause = *lost.failure;
  lock.unlock();
  listener_->on_peer_lost(lost.peer, cause);
}

void VerbsLink::disconnect(int peer) noexcept {
  const std::lock_guard lock(mutex_);
  if (Connection* with = find_connection(peer)) {
    retire(*with);
  }
}

std::optional<Error> VerbsLink::close(std::string_view why, Leaving leaving) noexcept {
  std::optional<Error> trouble = finish_sending(leaving, [&] {
    deliver_backlog();
    std::unique_lock lock(mutex_);
    return linger(lock);
  });
  const std::lock_guard lock(mutex_);
  retire_all(why);
  stop_connection_manager();
  return trouble;
}

// A CQE says that the peer's NIC has everything up to its WR. If the last WR was unsignalled, an
// empty send goes behind it to get one.
bool VerbsLink::awaits_delivery(Connection& to) {
  FrameQp& frames = to.frames;
  if (to.is_closed() || frames.is_drained()) {
    return false;
  }
  if (frames.open_qp != nullptr && frames.tx_queue.ends_unsignalled()) {
    // If the QP refuses it, the QP has failed, and its earlier WRs have CQEs that say so.
    const SendHeader header{static_cast<std::uint32_t>(rank_), 0, SendType::kNothing, 0, 0};
    static_cast<void>(frames.tx_queue.try_post(frames.open_qp, header, {}));
  }
  return true;
}

bool VerbsLink::progress_while_lingering() {
  const bool active = poll_cqs() != 0;
  reopen_all();
  return active;
}

bool VerbsLink::has_lost_frames(const Connection& to) const {
  return !to.has_left && !to.frames.is_drained();
}

}  // namespace wpl::verbs
