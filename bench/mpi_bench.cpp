// The loops of `warpline bench`, on MPI. compare.py builds it for each MPI and starts its ranks:
//
//   mpi_bench CPU TEST untouched|touched|validated SECONDS SIZE...
//   mpi_bench CPU startup LAUNCHED_AT
//
// A rank binds itself to CPU, since launchers differ in how they number cores. Rank 0 prints a
// JSON object for each row, with fields named as in `warpline bench --json`.
#include <mpi.h>
#include <sched.h>

#include <algorithm>
#include <cstdio>
#include <exception>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "bench/work/first_message.hpp"
#include "bench/work/host_arena.hpp"
#include "bench/work/sweep.hpp"
#include "mpi_messenger.hpp"

namespace warpline::bench {
namespace {

/// A library that searches a list needs minutes for 100,000 receives.
constexpr double kMatchBudgetS = 0.5;

void bind_to(int cpu) {
  cpu_set_t set;
  CPU_ZERO(&set);
  CPU_SET(cpu, &set);
  if (sched_setaffinity(0, sizeof set, &set) != 0) {
    throw std::runtime_error("cannot bind to CPU " + std::to_string(cpu));
  }
}

Plan read_plan(const std::vector<std::string>& words) {
  const std::map<std::string, Test> tests{
      {"latency", Test::kLatency},     {"bandwidth", Test::kBandwidth},
      {"match", Test::kMatch},         {"allreduce", Test::kAllreduce},
      {"allgather", Test::kAllgather}, {"alltoall", Test::kAlltoall},
      {"broadcast", Test::kBroadcast}, {"barrier", Test::kBarrier}};
  const std::map<std::string, Handling> handlings{{"untouched", Handling::kUntouched},
                                                  {"touched", Handling::kTouched},
                                                  {"validated", Handling::kValidated}};
  if (words.size() < 6 || !tests.contains(words[2]) || !handlings.contains(words[3])) {
    throw std::runtime_error("the form is: mpi_bench CPU TEST PAYLOAD SECONDS SIZE...");
  }
  Plan plan;
  plan.test = tests.at(words[2]);
  plan.handling = handlings.at(words[3]);
  plan.ranks = MpiMessenger::size();
  plan.seconds = std::stod(words[4]);
  plan.match_budget_s = kMatchBudgetS;
  for (std::size_t i = 5; i < words.size(); ++i) {
    plan.sizes.push_back(static_cast<std::size_t>(std::stoi(words[i])));  // MPI counts in int.
  }
  return plan;
}

void print(const Row& row) {
  const auto json = [](std::optional<double> value) {
    return value ? std::to_string(*value) : "null";
  };
  std::printf(
      "{\"bytes\":%zu,\"median_us\":%g,\"p99_us\":%g,\"partial\":%s,\"probe_before_ns\":%s,"
      "\"probe_after_ns\":%s,\"resident_bytes\":%zu}\n",
      row.size, row.median_us, row.p99_us, row.partial ? "true" : "false",
      json(row.probe_before_ns).c_str(), json(row.probe_after_ns).c_str(), row.resident_bytes);
  std::fflush(stdout);
}

void measure(const std::vector<std::string>& words) {
  MpiMessenger messenger;
  if (messenger.size() % 2 != 0) {
    throw std::runtime_error(
        "it needs an even number of ranks; is mpirun of the same MPI as mpicxx?");
  }
  if (words[2] == "startup") {
    Team team(messenger);
    const Row row = measure_first_message(team, std::stod(words[3]));
    if (team.rank() == 0) {
      print(row);
    }
    return;
  }
  const Plan plan = read_plan(words);
  Team team(messenger, is_collective(plan.test));
  HostArena arena(arena_bytes(plan));
  sweep(team, arena, plan, [&plan](Row row) {
    // UCX can be ten times slower in later passes over a deep queue, and a peer gets its best.
    if (plan.test == Test::kMatch) {
      row.median_us = std::min(row.median_us, row.first_us);
    }
    print(row);
  });
}

}  // namespace
}  // namespace warpline::bench

int main(int argc, char** argv) {
  try {
    const std::vector<std::string> words(argv, argv + argc);
    if (words.size() < 4) {
      throw std::runtime_error("too few arguments; bench/compare.py runs this program");
    }
    warpline::bench::bind_to(std::stoi(words[1]));
    MPI_Init(&argc, &argv);
    warpline::bench::measure(words);
    MPI_Finalize();
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "mpi_bench: %s\n", error.what());
    return 1;
  }
}
