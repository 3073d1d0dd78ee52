// The warpline command: parses the command line and hands over to a subcommand.
#include <fmt/format.h>
#include <warpline/warpline.h>

#include <CLI/CLI.hpp>
#include <cstdio>
#include <exception>
#include <span>
#include <string>

#include "bench/command.hpp"
#include "run/command.hpp"
#include "run/report.hpp"

namespace warpline::tool {
namespace {

constexpr int kBadInput = 2;

int refuse(const std::string& reason) {
  report("{}", reason);
  return kBadInput;
}

int dispatch(std::span<char*> arguments) {
  CLI::App app("Runs and measures programs that use Warpline.", "warpline");
  app.set_version_flag("--version", fmt::format("warpline {}", wpl_version()));
  app.require_subcommand(0, 1);

  int exit_code = 0;
  const RunArguments split = split_at_program(arguments);
  add_run_command(app, split.program, exit_code);
  add_bench_command(app, exit_code);
  try {
    app.parse(static_cast<int>(split.own.size()), split.own.data());
  } catch (const CLI::Success& help_or_version) {
    return app.exit(help_or_version);
  } catch (const CLI::ParseError& error) {
    return refuse(fmt::format("{}; see --help", error.what()));
  }
  if (app.get_subcommands().empty()) {
    std::fputs(app.help().c_str(), stderr);
    return kBadInput;
  }
  return exit_code;
}

}  // namespace
}  // namespace warpline::tool

int main(int argc, char** argv) {
  try {
    return warpline::tool::dispatch({argv, argv + argc});
  } catch (const std::exception& error) {
    return warpline::tool::refuse(error.what());
  }
}
