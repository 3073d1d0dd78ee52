#include "run/command.hpp"

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <memory>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>

#include "run/launcher.hpp"

namespace warpline::tool {
namespace {

struct RunOptions {
  std::string ranks;
  bool keep_going = false;
  bool no_bind = false;
};

/// The parser does not see PROGRAM, so its own usage line would leave it out.
class RunHelp : public CLI::Formatter {
 public:
  std::string make_usage(const CLI::App* /*app*/, std::string /*name*/) const override {
    return "Usage: warpline run -n N [--keep-going] [--no-bind] PROGRAM [ARGS...]\n";
  }
};

/// Decimal only: CLI11 would read 010 as eight.
int parse_ranks(const std::string& text) {
  std::istringstream input(text);
  int ranks = 0;
  std::string rest;
  if (!(input >> ranks) || input >> rest) {
    throw std::runtime_error(
        fmt::format("-n takes a number of ranks from 1 to {}, not '{}'", kMaxRanks, text));
  }
  return ranks;
}

}  // namespace

RunArguments split_at_program(std::span<char*> arguments) {
  if (arguments.size() < 2 || std::string_view(arguments[1]) != "run") {
    return {arguments, {}};
  }
  for (std::size_t i = 2; i < arguments.size(); ++i) {
    const std::string_view word = arguments[i];
    if (word == "--") {
      return {arguments.first(i), arguments.subspan(i + 1)};
    }
    if (!word.starts_with('-')) {
      return {arguments.first(i), arguments.subspan(i)};
    }
    if (word == "-n" || word == "--ranks") {
      ++i;
    }
  }
  return {arguments, {}};
}

void add_run_command(CLI::App& app, std::span<char*> program, int& exit_code) {
  const auto options = std::make_shared<RunOptions>();
  CLI::App* run = app.add_subcommand("run", "Start the ranks of a job on this machine");
  run->formatter(std::make_shared<RunHelp>());
  run->add_option("-n,--ranks", options->ranks, "How many ranks to start")
      ->type_name("N")
      ->required();
  run->add_flag("--keep-going", options->keep_going, "Let the other ranks live on when one fails");
  run->add_flag("--no-bind", options->no_bind, "Do not give each rank its own cores");
  run->callback([options, program, &exit_code] {
    exit_code = launch({.ranks = parse_ranks(options->ranks),
                        .keep_going = options->keep_going,
                        .bind = !options->no_bind,
                        .command = {program.begin(), program.end()},
                        .environment = {}});
  });
}

}  // namespace warpline::tool
