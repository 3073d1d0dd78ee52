// Times an exchange of exchanges.hpp. A clock read costs a third of a small message, so the figure
// that counts comes from batches of steps with no clock read inside.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>

#include "bench/work/clock.hpp"
#include "bench/work/plan.hpp"
#include "bench/work/probe.hpp"
#include "bench/work/samples.hpp"
#include "bench/work/team.hpp"

namespace warpline::bench {

/// An exchange that hands the GPU a whole batch and sleeps until it has ended. It has no step().
template <class Exchange>
concept RunsOnGpu = requires(Exchange& exchange, std::size_t steps) {
  exchange.run(steps);
};

/// Long enough to hide the start and the end of a batch, which on a GPU are a launch and a wake-up.
/// On the host it is short enough that most batches miss the scheduler's tick.
template <class Exchange>
inline constexpr double kBatchS = RunsOnGpu<Exchange> ? 20e-3 : 1e-3;

/// The most steps that are timed singly after each batch.
inline constexpr std::size_t kMostSingleSteps = 256;

template <Messenger M, class Exchange>
double time_batch(Team<M>& team, Exchange& exchange, std::size_t steps) {
  return team.timed([&exchange, steps] {
    if constexpr (RunsOnGpu<Exchange>) {
      exchange.run(steps);
    } else {
      for (std::size_t done = 0; done < steps; ++done) {
        exchange.step();
      }
    }
  });
}

/// Runs the exchange untimed for `seconds` or more, and returns the steps that make a batch. Two
/// batches in a row must be long enough, since one may be slow from set-up or an interruption.
template <Messenger M, class Exchange>
std::size_t warm_up(Team<M>& team, Exchange& exchange, double seconds) {
  std::size_t steps = 1;
  int long_enough = 0;
  for (double spent_s = 0; long_enough < 2 || spent_s < seconds;) {
    const double took_s = time_batch(team, exchange, steps);
    spent_s += took_s;
    if (took_s < kBatchS<Exchange>) {
      steps *= 2;
      long_enough = 0;
    } else {
      ++long_enough;
    }
  }
  return steps;
}

template <class Exchange>
void time_single_steps(Exchange& exchange, bool leads, std::size_t steps, Samples& samples) {
  if (!leads) {
    for (std::size_t done = 0; done < steps; ++done) {
      exchange.step();
    }
    return;
  }
  std::array<double, kMostSingleSteps + 1> times_s{};
  times_s[0] = now_s();
  for (std::size_t done = 1; done <= steps; ++done) {
    exchange.step();
    times_s[done] = now_s();
  }
  for (std::size_t done = 1; done <= steps; ++done) {
    samples.add_step(times_s[done] - times_s[done - 1], exchange.messages_per_step());
  }
}

/// The ranks pause outside the library and keep their processors, as if they computed. Each step is
/// timed alone, with the host message that starts it.
template <Messenger M, class Exchange>
void time_steps_after_quiet(Team<M>& team, Exchange& exchange, const Plan& plan, Samples& samples) {
  constexpr double kLeastSteps = 5;
  const auto steps = static_cast<std::size_t>(std::max(plan.seconds / plan.quiet_s, kLeastSteps));
  for (std::size_t done = 0; done < steps; ++done) {
    for (const double end_s = now_s() + plan.quiet_s; now_s() < end_s;) {
    }
    const double took_s = time_batch(team, exchange, 1);
    samples.add_batch(took_s, exchange.messages_per_step());
    samples.add_step(took_s, exchange.messages_per_step());
  }
}

/// Every rank of the team calls this. Rank 0's row is the whole one.
template <Messenger M, class Exchange>
Row measure_exchange(Team<M>& team, Probe<M>& probe, Exchange&& exchange, const Plan& plan) {
  Row row;
  row.window = exchange.window();
  team.messenger().watch(true);
  std::size_t steps = warm_up(team, exchange, plan.seconds / 4);
  team.messenger().watch(false);
  row.path = team.from_follower(team.messenger().path());

  Samples samples;
  row.probe_before_ns = probe.measure_ns();
  const double start_s = now_s();
  const double start_cpu_s = cpu_s();
  if (plan.quiet_s > 0) {
    time_steps_after_quiet(team, exchange, plan, samples);
  }
  while (plan.quiet_s == 0 && !samples.enough(plan.seconds)) {
    const double took_s = time_batch(team, exchange, steps);
    if (took_s < kBatchS<Exchange> / 4) {
      steps *= 2;  // Other processes slowed the warm-up, and so the batch came out too small.
      continue;
    }
    samples.add_batch(took_s, steps * exchange.messages_per_step());
    if constexpr (RunsOnGpu<Exchange>) {
      samples.add_step(took_s, steps * exchange.messages_per_step());
    } else if (steps == 1) {
      samples.add_step(took_s, exchange.messages_per_step());
    } else {
      time_single_steps(exchange, team.leads(), std::min((steps + 3) / 4, kMostSingleSteps),
                        samples);
    }
  }
  const double used_cpu_s = cpu_s() - start_cpu_s;
  row.cpu_share = team.largest(used_cpu_s / (now_s() - start_s));
  row.probe_after_ns = probe.measure_ns();
  samples.summarise(team, row);
  return row;
}

}  // namespace warpline::bench
