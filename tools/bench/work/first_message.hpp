// A rank's part in the startup test.
#pragma once

#include <cstddef>
#include <cstdint>

#include "bench/work/clock.hpp"
#include "bench/work/plan.hpp"
#include "bench/work/team.hpp"

namespace warpline::bench {

/// This process's resident memory. Throws if /proc does not tell.
std::size_t resident_bytes();

/// Every rank of the team calls this as soon as it can send. `launched_s` is what now_s() read
/// just before the launcher was started. The row has the slowest pair and the largest rank.
template <Messenger M>
Row measure_first_message(Team<M>& team, double launched_s) {
  M& messenger = team.messenger();
  std::uint64_t word = 0;
  messenger.watch(true);
  if (team.leads()) {
    messenger.send(&word, sizeof word, team.partner(), kDataTag);
  } else {
    messenger.recv(&word, sizeof word, team.partner(), kDataTag);
  }
  const double arrived_s = team.leads() ? launched_s : now_s();
  const auto resident = static_cast<double>(resident_bytes());

  Row row;
  row.size = sizeof word;
  row.batches = 1;
  row.median_us = team.largest(arrived_s - launched_s) * 1e6;
  row.p99_us = row.median_us;
  row.resident_bytes = static_cast<std::size_t>(team.largest(resident));
  row.path = team.from_follower(messenger.path());
  return row;
}

}  // namespace warpline::bench
