// Measures how far apart two ranks run, as the time that a cache line takes between them. A
// hypervisor may move a guest's cores at any moment, and every shared-memory figure moves with it.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>

#include "bench/work/team.hpp"

namespace warpline::bench {

/// A cache line that two processes share.
class SharedLine {
 public:
  SharedLine() = default;
  SharedLine(const SharedLine&) = delete;
  SharedLine& operator=(const SharedLine&) = delete;
  ~SharedLine();

  /// Returns the name for the other process to open, or an empty one on failure.
  std::string create();
  /// Does nothing if there is no such line, as on another machine.
  void open(const std::string& name);
  /// Takes the name away, so that nothing outlives the processes.
  void unlink();

  /// Both processes call this together, one of them leading. Returns the one-way time, or nothing
  /// if the line is not shared or the other process did not keep up.
  std::optional<double> bounce_ns(bool leads);

 private:
  void map(int fd);
  bool bounce(bool leads, std::uint64_t first, double deadline_s);
  [[nodiscard]] bool await(std::uint64_t value, double deadline_s) const;

  std::atomic<std::uint64_t>* word_ = nullptr;
  std::string created_name_;
  std::uint64_t calls_ = 0;
};

/// Probes the first pair. Every rank of the team makes the same calls.
template <Messenger M>
class Probe {
 public:
  explicit Probe(Team<M>& team) : team_(team) {
    const std::string name = team.from_follower(team.rank() == 1 ? line_.create() : "");
    if (team.rank() == 0) {
      line_.open(name);
    }
    team.largest(0);
    line_.unlink();
  }

  /// Only rank 0's result counts.
  std::optional<double> measure_ns() {
    team_.largest(0);
    return line_.bounce_ns(team_.leads());
  }

 private:
  Team<M>& team_;
  SharedLine line_;
};

}  // namespace warpline::bench
