// Measures each size of a plan of messages or collectives.
#pragma once

#include <cstddef>
#include <functional>

#include "bench/work/collectives.hpp"
#include "bench/work/exchanges.hpp"
#include "bench/work/halo.hpp"
#include "bench/work/matching.hpp"
#include "bench/work/plan.hpp"
#include "bench/work/probe.hpp"
#include "bench/work/team.hpp"
#include "bench/work/timing.hpp"

namespace warpline::bench {

using RowSink = std::function<void(const Row&)>;

template <Messenger M, class P>
Row measure_row(Team<M>& team, Probe<M>& probe, P& payloads, const Plan& plan, std::size_t size) {
  if (plan.test == Test::kMatch) {
    return measure_matching(team, probe, payloads, plan, size);
  }
  if (plan.test == Test::kHalo) {
    return measure_exchange(team, probe, Halo<M, P>(team, payloads, size, {}), plan);
  }
  if (plan.test == Test::kBandwidth) {
    return measure_exchange(team, probe, Stream<M, P>(team, payloads, plan, size), plan);
  }
  return measure_exchange(team, probe, PingPong<M, P>(team, payloads, size), plan);
}

template <Handling kHandling, Messenger M, class Arena>
void sweep_with(Team<M>& team, Arena& arena, const Plan& plan, const RowSink& sink) {
  Probe<M> probe(team);
  Payloads<Arena, kHandling> payloads(arena, team.rank() / 2);
  for (const std::size_t size : plan.sizes) {
    Row row = is_collective(plan.test)
                  ? measure_exchange(team, probe, Together(team, arena, plan, size), plan)
                  : measure_row(team, probe, payloads, plan, size);
    row.size = size;
    if (team.rank() == 0) {
      sink(row);
    }
  }
}

/// Every rank of the team calls this, with an arena of arena_bytes(plan). At rank 0, `sink` gets
/// each row as soon as it is measured.
template <Messenger M, class Arena>
void sweep(Team<M>& team, Arena& arena, const Plan& plan, const RowSink& sink) {
  switch (plan.handling) {
    case Handling::kUntouched:
      return sweep_with<Handling::kUntouched>(team, arena, plan, sink);
    case Handling::kTouched:
      return sweep_with<Handling::kTouched>(team, arena, plan, sink);
    case Handling::kValidated:
      return sweep_with<Handling::kValidated>(team, arena, plan, sink);
  }
}

}  // namespace warpline::bench
