// The options of `warpline bench`, as typed and as understood.
#pragma once

#include <warpline/warpline.h>

#include <chrono>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "bench/work/plan.hpp"

namespace warpline::bench {

inline constexpr int kDefaultRanks = 2;

/// What starts the measured messages.
enum class Starter { kHost, kStream, kGraph, kKernel };

/// For each operation that the GPU starts, and each firing of a channel.
inline constexpr std::chrono::seconds kOperationTimeout{10};

/// Beyond an operation's timeout, so that the failure which is reported is that operation's.
inline constexpr std::chrono::seconds kBatchLimit = kOperationTimeout + std::chrono::seconds(2);

struct Arguments {
  std::string test;
  std::optional<std::string> sizes;
  std::optional<std::string> memory;
  std::optional<std::string> transport;
  std::optional<std::string> protocol;
  std::optional<std::string> ranks;
  std::optional<std::string> time;
  std::optional<std::string> quiet;
  std::optional<std::string> launched_at;
  std::optional<std::string> from;
  std::optional<std::string> compute;
  std::optional<std::string> steps;
  std::optional<std::string> report;
  std::optional<std::string> rows;
  bool channel = false;
  bool touch = false;
  bool validate = false;
  bool json = false;
};

struct Settings {
  Plan plan;
  bool cuda = false;
  wpl_protocol protocol = WPL_PROTOCOL_AUTO;
  Starter starter = Starter::kHost;
  bool channel = false;
  std::optional<double> compute_s;  ///< Before each send. 0 is an empty kernel.
  std::size_t graph_steps = 0;      ///< Round trips or windows in one graph.
  std::optional<int> ranks;
  std::optional<double> launched_s;
  bool json = false;
  std::string* kept_rows = nullptr;  ///< If set, it gets each printed row as a line of JSON.
  bool in_job = false;               ///< A launcher started this process as a rank.
};

/// Throws std::runtime_error, naming the option that is wrong.
Settings interpret(const Arguments& arguments);

/// Throws std::runtime_error if the buffers of so many ranks would exhaust the machine's memory.
void require_host_memory(const Settings& settings, int ranks);

/// The command that runs this program with the arguments. The transport is left to the environment.
std::vector<std::string> command_line(const Arguments& arguments);

std::string_view name_of(Test test);
std::string_view name_of(Handling handling);
std::string_view name_of(Starter starter);
std::string_view protocol_name(wpl_protocol protocol);

}  // namespace warpline::bench
