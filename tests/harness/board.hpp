// The memory that a job's ranks share with each other and with the test that started them.
#pragma once

#include <pthread.h>
#include <semaphore.h>
#include <sys/types.h>

#include <array>
#include <atomic>
#include <cstddef>

namespace suite {

inline constexpr int kMaxRanks = 48;

/// NUL-terminated.
using BoardText = std::array<char, 512>;

/// One rank's part of the board.
struct Seat {
  std::atomic<pid_t> pid;
  std::atomic<bool> finished;  ///< Its body has returned.
  std::atomic<bool> gone;      ///< Its process has ended and been reaped.
  BoardText step;              ///< What it is doing, for the report of a failure, crash or hang.
  std::array<sem_t, kMaxRanks> signals;  ///< By sender.
  std::array<std::byte, 4096> offer;     ///< Its part of a gather.
};

struct Board {
  std::atomic<bool> failed;
  std::atomic<bool> skip_is_claimed;  ///< The first rank to set it writes the reason.
  std::atomic<bool> skipped;          ///< A rank has skipped, and `skip_reason` is whole.
  BoardText skip_reason;
  pthread_barrier_t barrier;
  std::array<Seat, kMaxRanks> seats;
};

}  // namespace suite
