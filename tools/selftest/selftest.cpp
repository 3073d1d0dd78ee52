#include "selftest/selftest.hpp"

#include <fmt/format.h>

#include <filesystem>
#include <stdexcept>

#include "bench/quantities.hpp"
#include "run/launcher.hpp"
#include "selftest/rank.hpp"

namespace warpline::selftest {
namespace {

std::optional<int> read_ranks(const std::optional<std::string>& text) {
  if (!text) {
    return std::nullopt;
  }
  const std::optional<std::size_t> ranks = bench::parse_count(*text);
  if (!ranks || *ranks < 2 || *ranks > tool::kMaxRanks) {
    throw std::runtime_error(
        fmt::format("--ranks takes a number from 2 to {}, not '{}'", tool::kMaxRanks, *text));
  }
  return static_cast<int>(*ranks);
}

}  // namespace

int run(const Arguments& arguments) {
  if (tool::is_in_job()) {
    return run_rank(arguments, read_ranks(arguments.ranks));
  }
  return launch_ranks(arguments);
}

int launch_ranks(const Arguments& arguments) {
  tool::Launch job;
  job.ranks = read_ranks(arguments.ranks).value_or(2);
  job.bind = false;  // Nothing is timed, and so it needs no hwloc.
  job.command = {std::filesystem::read_symlink("/proc/self/exe"), "selftest"};
  if (arguments.quick) {
    job.command.emplace_back("--quick");
  }
  if (arguments.json) {
    job.command.emplace_back("--json");
  }
  return tool::launch(job);
}

}  // namespace warpline::selftest
