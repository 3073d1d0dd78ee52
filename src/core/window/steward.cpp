#include "core/window/steward.hpp"

#include "core/comm.hpp"

namespace wpl {

void Steward::start() {
  if (comm_.attendance.serves_peers.exchange(true)) {
    return;
  }
  try {
    comm_.context().progress_thread().add(*this);
  } catch (...) {
    comm_.attendance.serves_peers = false;
    throw;
  }
}

void Steward::stop() noexcept {
  if (comm_.attendance.serves_peers.exchange(false)) {
    comm_.context().progress_thread().remove(*this);
  }
}

Duration Steward::run(bool /*events*/, std::vector<pollfd>& /*fds*/) {
  constexpr Duration kShortest = std::chrono::milliseconds(1);
  constexpr Duration kLongest = std::chrono::milliseconds(16);
  const Comm::Attendance& attendance = comm_.attendance;
  if (attendance.adopted.load()) {
    return kForever;
  }
  if (next_look_.passed()) {
    const std::uint64_t served = comm_.service().served();
    const bool wanted = std::exchange(served_, served) != served;
    period_ = wanted ? kShortest : std::clamp(2 * period_, kShortest, kLongest);
    next_look_ = Deadline(period_);
    if (attendance.waiters.load() == 0 && Clock::now() - attendance.tended.load() > 2 * kShortest) {
      comm_.context().progress_thread().adopt(comm_);
    }
  }
  return next_look_.left();
}

}  // namespace wpl
