#include "bench/settings.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <span>
#include <sstream>
#include <stdexcept>

#include "bench/quantities.hpp"
#include "run/launcher.hpp"

namespace warpline::bench {
namespace {

// Each list is in the order of its enumeration.
constexpr std::array<std::string_view, 14> kTests{
    "latency", "bandwidth", "match",     "halo",      "startup",  "put-latency", "put",
    "get",     "paged",     "allreduce", "allgather", "alltoall", "broadcast",   "barrier"};
constexpr std::array<std::string_view, 3> kHandlings{"untouched", "touched", "validated"};
constexpr std::array<std::string_view, 4> kProtocols{"auto", "inline", "buffered", "direct"};
constexpr std::array<std::string_view, 2> kMemories{"host", "cuda"};
constexpr std::array<std::string_view, 4> kStarters{"host", "stream", "graph", "kernel"};

constexpr const char* kDefaultSizes = "8,64,1K,8K,64K,1M,16M";
constexpr const char* kDefaultDepths = "1000,10000,100000";
constexpr const char* kDefaultPages = "1K,16K,64K";
constexpr const char* kDefaultCells = "100";
constexpr const char* kDefaultTime = "0.2s";

// These two keep the receives and the samples of a row within a few GiB.
constexpr std::size_t kMostDepth = 10'000'000;
constexpr double kMostSeconds = 60;

/// What is sent and what is received then still have a buffer each; see inbox_offset.
constexpr std::size_t kMostCells = 1000;

/// One for each rank still fits a size_t.
constexpr std::size_t kMostPartBytes = kMiB * kMiB;

// These two keep a step well within the timeout, and a graph quick to build.
constexpr double kMostComputeS = 10e-3;
constexpr std::size_t kMostGraphSteps = 10'000;

/// A GPU copies 64 MiB in little more than the time of a reply, so it needs full windows of them.
constexpr std::size_t kGpuWindowBytes = kFullWindow * 64 * kMiB;

[[noreturn]] void refuse(std::string_view option, std::string_view wanted, std::string_view text) {
  throw std::runtime_error(fmt::format("{} takes {}, not '{}'", option, wanted, text));
}

/// The position of `text` among `names`.
std::size_t choose(std::string_view option, std::span<const std::string_view> names,
                   std::string_view text) {
  const auto found = std::find(names.begin(), names.end(), folded(text));
  if (found == names.end()) {
    std::string wanted(names.front());
    for (const std::string_view name : names.subspan(1)) {
      wanted.append(name == names.back() ? " or " : ", ").append(name);
    }
    refuse(option, wanted, text);
  }
  return static_cast<std::size_t>(found - names.begin());
}

std::size_t read_size(Test test, const std::string& text) {
  const std::optional<std::size_t> size = parse_bytes(text);
  if (test == Test::kMatch && (!size || *size < 1 || *size > kMostDepth)) {
    refuse("--sizes", fmt::format("queue depths from 1 to {} for match", kMostDepth), text);
  }
  if (test == Test::kHalo && (!size || *size < 1 || *size > kMostCells)) {
    refuse("--sizes", fmt::format("from 1 to {} cells for halo", kMostCells), text);
  }
  if (!size || (test == Test::kPaged && *size == 0)) {
    refuse("--sizes", "whole numbers of bytes, such as 8,64K,1M", text);
  }
  if (test == Test::kBarrier && *size != 0) {
    refuse("--sizes", "only 0 for barrier", text);
  }
  if (test == Test::kAllreduce && *size % 4 != 0) {
    refuse("--sizes", "multiples of 4 for allreduce", text);
  }
  if (is_collective(test) && *size > kMostPartBytes) {
    refuse("--sizes", "up to 1024G for a collective", text);
  }
  return *size;
}

const char* default_sizes(Test test) {
  switch (test) {
    case Test::kMatch:
      return kDefaultDepths;
    case Test::kHalo:
      return kDefaultCells;
    case Test::kPaged:
      return kDefaultPages;
    case Test::kBarrier:
      return "0";
    default:
      return kDefaultSizes;
  }
}

std::vector<std::size_t> read_sizes(Test test, const std::optional<std::string>& text) {
  std::vector<std::size_t> sizes;
  std::istringstream list(text.value_or(default_sizes(test)));
  for (std::string entry; std::getline(list, entry, ',');) {
    if (!folded(entry).empty()) {
      sizes.push_back(read_size(test, entry));
    }
  }
  if (sizes.empty()) {
    refuse("--sizes", "at least one size", list.str());
  }
  return sizes;
}

double read_time(const std::string& text) {
  const std::optional<double> seconds = parse_seconds(text);
  if (!seconds || *seconds <= 0 || *seconds > kMostSeconds) {
    refuse("--time", fmt::format("a time above 0 and up to {}s, such as 50ms", kMostSeconds), text);
  }
  return *seconds;
}

double read_quiet(Test test, const std::string& text) {
  const std::optional<double> seconds = parse_seconds(text);
  if (!seconds || *seconds <= 0 || *seconds > 1) {
    refuse("--quiet", "a time above 0 and up to 1s, such as 10ms", text);
  }
  if (test != Test::kLatency && test != Test::kBandwidth) {
    throw std::runtime_error("--quiet is for latency and bandwidth");
  }
  return *seconds;
}

double read_compute(const std::string& text) {
  const std::optional<double> seconds = parse_seconds(text);
  if (!seconds || *seconds > kMostComputeS) {
    refuse("--compute", fmt::format("a time from 0 to {:g}ms, such as 5us", kMostComputeS * 1e3),
           text);
  }
  return *seconds;
}

std::size_t read_steps(Test test, const std::optional<std::string>& text) {
  if (!text) {
    return test == Test::kBandwidth ? 1 : 100;
  }
  const std::optional<std::size_t> steps = parse_count(*text);
  if (!steps || *steps < 1 || *steps > kMostGraphSteps) {
    refuse("--steps", fmt::format("a number from 1 to {}", kMostGraphSteps), *text);
  }
  return *steps;
}

int read_ranks(const std::string& text) {
  const std::optional<std::size_t> ranks = parse_count(text);
  if (!ranks || *ranks < 2 || *ranks > tool::kMaxRanks) {
    refuse("--ranks", fmt::format("a number from 2 to {}", tool::kMaxRanks), text);
  }
  return static_cast<int>(*ranks);
}

double read_clock(const std::string& text) {
  const std::optional<double> seconds = parse_seconds(text);
  if (!seconds) {
    refuse("--launched-at", "a reading of the monotonic clock in seconds", text);
  }
  return *seconds;
}

/// The match test handles its payloads outside the timing, so it can always afford to check them.
Handling handling_for(Test test, const Arguments& arguments) {
  if (arguments.validate || test == Test::kMatch) {
    return Handling::kValidated;
  }
  return arguments.touch ? Handling::kTouched : Handling::kUntouched;
}

void check_startup(const Arguments& arguments, const Settings& settings) {
  if (arguments.sizes || arguments.protocol || arguments.touch || arguments.validate ||
      settings.cuda) {
    throw std::runtime_error(
        "startup sends 8 bytes of host memory, and takes none of --sizes, --memory cuda, "
        "--protocol, --touch and --validate");
  }
  if (settings.in_job && !settings.launched_s) {
    throw std::runtime_error("startup times its own launch, so run it outside a job");
  }
}

void check_starter(const Arguments& arguments, const Settings& settings) {
  const auto forbid = [](bool is_senseless, const std::string& why) {
    if (is_senseless) {
      throw std::runtime_error(why);
    }
  };
  const bool is_latency = settings.plan.test == Test::kLatency;
  const bool is_halo = settings.plan.test == Test::kHalo;
  const bool is_exchange = is_latency || is_halo || settings.plan.test == Test::kBandwidth;
  if (settings.starter == Starter::kHost) {
    forbid(settings.channel && !is_latency,
           "--channel is for latency, and for bandwidth and halo when the GPU starts them");
  } else {
    const std::string from = fmt::format("--from {}", name_of(settings.starter));
    if (is_collective(settings.plan.test)) {
      forbid(settings.starter == Starter::kKernel, "a kernel cannot start a collective");
      forbid(settings.channel, "--channel is for messages, not for collectives");
      forbid(arguments.validate && settings.starter == Starter::kGraph,
             "a collective is validated from the host or a stream, not in a graph");
    } else {
      forbid(!is_exchange, from + " is for latency, bandwidth, halo and collectives");
      forbid(is_halo && settings.starter == Starter::kKernel,
             "halo is started by the host, a stream or a graph");
    }
    forbid(!settings.cuda, from + " needs --memory cuda");
    forbid(arguments.protocol.has_value(),
           from + " takes no --protocol: only the host can force one");
    forbid(arguments.touch, from + " takes no --touch; use --compute or --validate");
    forbid(arguments.quiet.has_value(), from + " takes no --quiet: its steps are not timed singly");
  }
  forbid(settings.channel && arguments.protocol,
         "--channel takes no --protocol: a channel chooses its own path");
  forbid(arguments.compute && !is_latency && !is_halo, "--compute is for latency and halo");
  forbid(arguments.compute && !settings.cuda, "--compute runs a kernel, and needs --memory cuda");
  forbid(arguments.steps && settings.starter != Starter::kGraph, "--steps is for --from graph");
}

std::optional<double> available_host_bytes() {
  std::ifstream file("/proc/meminfo");
  for (std::string word; file >> word;) {
    if (double kib = 0; word == "MemAvailable:" && file >> kib) {
      return kib * 1024;
    }
  }
  return std::nullopt;
}

}  // namespace

Settings interpret(const Arguments& arguments) {
  Settings settings;
  Plan& plan = settings.plan;
  plan.test = static_cast<Test>(choose("bench", kTests, arguments.test));
  plan.handling = handling_for(plan.test, arguments);
  plan.seconds = read_time(arguments.time.value_or(kDefaultTime));
  settings.cuda = choose("--memory", kMemories, arguments.memory.value_or("host")) == 1;
  settings.protocol = static_cast<wpl_protocol>(
      choose("--protocol", kProtocols, arguments.protocol.value_or("auto")));
  settings.json = arguments.json;
  settings.in_job = tool::is_in_job();
  if (arguments.ranks) {
    settings.ranks = read_ranks(*arguments.ranks);
  }
  if (arguments.quiet) {
    plan.quiet_s = read_quiet(plan.test, *arguments.quiet);
  }
  settings.starter =
      static_cast<Starter>(choose("--from", kStarters, arguments.from.value_or("host")));
  settings.channel = arguments.channel;
  settings.graph_steps = read_steps(plan.test, arguments.steps);
  if (arguments.compute) {
    settings.compute_s = read_compute(*arguments.compute);
  }
  check_starter(arguments, settings);
  if (arguments.launched_at) {
    settings.launched_s = read_clock(*arguments.launched_at);
  }
  if (settings.cuda && plan.handling == Handling::kUntouched) {
    plan.window_bytes = kGpuWindowBytes;
  }
  if ((is_one_sided(plan.test) || is_collective(plan.test)) && arguments.protocol) {
    throw std::runtime_error("--protocol is for messages, not for puts, gets or collectives");
  }
  if (plan.test == Test::kStartup) {
    check_startup(arguments, settings);
  } else {
    plan.sizes = read_sizes(plan.test, arguments.sizes);
  }
  return settings;
}

// The kernel would grant the memory and then kill some process to find it.
void require_host_memory(const Settings& settings, int ranks) {
  constexpr double kGiB = 1024.0 * kMiB;
  if (settings.cuda || settings.plan.sizes.empty()) {
    return;
  }
  Plan plan = settings.plan;
  plan.ranks = is_collective(plan.test) ? ranks : ranks / 2 * 2;
  const int buffers = is_one_sided(settings.plan.test) ? 2 : 1;
  const double needed = static_cast<double>(arena_bytes(plan)) * plan.ranks * buffers;
  if (const std::optional<double> available = available_host_bytes();
      available && needed > *available) {
    throw std::runtime_error(
        fmt::format("these --sizes need {:.1f} GiB of memory on {} ranks, and {:.1f} GiB are "
                    "available; ask for smaller sizes or fewer ranks",
                    needed / kGiB, ranks, *available / kGiB));
  }
}

std::vector<std::string> command_line(const Arguments& arguments) {
  std::vector<std::string> command{std::filesystem::read_symlink("/proc/self/exe"), "bench"};
  if (!arguments.test.empty()) {
    command.push_back(folded(arguments.test));
  }
  const auto add_option = [&command](const char* name, const std::optional<std::string>& value) {
    if (value) {
      command.insert(command.end(), {name, *value});
    }
  };
  const auto add_flag = [&command](const char* name, bool given) {
    if (given) {
      command.emplace_back(name);
    }
  };
  add_option("--sizes", arguments.sizes);
  add_option("--memory", arguments.memory);
  add_option("--protocol", arguments.protocol);
  add_option("--ranks", arguments.ranks);
  add_option("--time", arguments.time);
  add_option("--quiet", arguments.quiet);
  add_option("--launched-at", arguments.launched_at);
  add_option("--from", arguments.from);
  add_option("--compute", arguments.compute);
  add_option("--steps", arguments.steps);
  add_option("--report", arguments.report);
  add_flag("--channel", arguments.channel);
  add_flag("--touch", arguments.touch);
  add_flag("--validate", arguments.validate);
  add_flag("--json", arguments.json);
  return command;
}

std::string_view name_of(Test test) { return kTests.at(static_cast<std::size_t>(test)); }

std::string_view name_of(Handling handling) {
  return kHandlings.at(static_cast<std::size_t>(handling));
}

std::string_view name_of(Starter starter) {
  return kStarters.at(static_cast<std::size_t>(starter));
}

std::string_view protocol_name(wpl_protocol protocol) { return kProtocols.at(protocol); }

}  // namespace warpline::bench
