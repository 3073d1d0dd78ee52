// `warpline selftest`: checked transfers over every path that the machine or the job has.
#pragma once

#include <optional>
#include <string>

namespace warpline::selftest {

/// The setups of `--quick`.
inline constexpr const char* kDefaultSetup = "default";
inline constexpr const char* kNetworkSetup = "network";

/// The transfer of a result that stands for all those of its setup.
inline constexpr const char* kWholeSetup = "all";

struct Arguments {
  std::optional<std::string> ranks;
  bool quick = false;
  bool json = false;
};

/// Joins the job that this process is a rank of, or else starts one. Returns the status to exit
/// with. Throws std::runtime_error on bad input.
int run(const Arguments& arguments);

/// Starts a job in either case. The caller has one thread.
int launch_ranks(const Arguments& arguments);

}  // namespace warpline::selftest
