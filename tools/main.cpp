// The warpline command: parses the command line and hands over to a subcommand.
#include <fmt/format.h>
#include <warpline/warpline.h>

#include <CLI/CLI.hpp>
#include <cstdio>
#include <exception>
#include <optional>
#include <span>
#include <string>

#include "bench/command.hpp"
#include "doctor/doctor.hpp"
#include "preload.hpp"
#include "run/command.hpp"
#include "run/report.hpp"
#include "selftest/selftest.hpp"

namespace warpline::tool {
namespace {

constexpr int kBadInput = 2;

int refuse(const std::string& reason) {
  report("{}", reason);
  return kBadInput;
}

std::optional<std::string> value_of(const CLI::App& command, const char* option) {
  return command.count(option) != 0 ? std::optional(command[option]->results().back())
                                    : std::nullopt;
}

void add_doctor_command(CLI::App& app, int& exit_code) {
  CLI::App* command = app.add_subcommand("doctor", "Say why transfers are slow here, or fail");
  command->add_option("--sysroot")
      ->description("Only read the sys, proc and dev in this folder, and try nothing")
      ->type_name("FOLDER");
  command->add_flag("--json")->description("Print one JSON object");
  command->footer("It exits with 1 if it finds a problem, which is worse than a warning.");
  command->callback([command, &exit_code] {
    exit_code = doctor::diagnose(value_of(*command, "--sysroot"), command->count("--json") != 0);
  });
}

void add_selftest_command(CLI::App& app, int& exit_code) {
  CLI::App* command = app.add_subcommand("selftest", "Check transfers over every path there is");
  command->add_option("--ranks")
      ->description("How many ranks; they take the GPUs in turn (default 2)")
      ->type_name("N");
  command->add_flag("--quick")->description(
      "Only the usual transfers, on this machine and on its best network");
  command->add_flag("--json")->description("Print a JSON object for each transfer");
  command->footer(
      "The command starts its own ranks, or joins the job that it was started in.\n"
      "It exits with 1 if a transfer fails.");
  command->callback([command, &exit_code] {
    exit_code = selftest::run({.ranks = value_of(*command, "--ranks"),
                               .quick = command->count("--quick") != 0,
                               .json = command->count("--json") != 0});
  });
}

void add_settings_command(CLI::App& app, int& exit_code) {
  CLI::App* command = app.add_subcommand("settings", "List the settings and their values");
  command->add_flag("--json")->description("Print one JSON object");
  command->callback(
      [command, &exit_code] { exit_code = doctor::list_settings(command->count("--json") != 0); });
}

/// The parser sees `warpline preload LIBRARY`, and not the command after it.
RunArguments split_at_preloaded(std::span<char*> arguments) {
  constexpr std::size_t kOwnWords = 3;
  const auto is = [&](std::size_t i, std::string_view word) {
    return i < arguments.size() && arguments[i] == word;
  };
  if (!is(1, "preload") || arguments.size() <= kOwnWords || is(kOwnWords, "--help") ||
      is(kOwnWords, "-h")) {
    return {arguments, {}};
  }
  return {arguments.first(kOwnWords), arguments.subspan(kOwnWords + (is(kOwnWords, "--") ? 1 : 0))};
}

void add_preload_command(CLI::App& app, std::span<char*> program, int& exit_code) {
  CLI::App* command = app.add_subcommand("preload", "Run a program for NCCL on Warpline");
  command->add_option("library")->description("The library to stand in for: nccl")->required();
  command->footer(
      "The command to run follows the library, and its children run on Warpline too:\n"
      "  warpline preload nccl torchrun --nproc-per-node 2 train.py");
  command->callback([command, program, &exit_code] {
    exit_code = preload(*value_of(*command, "library"), program);
  });
}

int dispatch(std::span<char*> arguments) {
  CLI::App app("Runs programs that use Warpline, and measures and examines the machine.",
               "warpline");
  app.set_version_flag("--version", fmt::format("warpline {}", wpl_version()));
  app.require_subcommand(0, 1);

  int exit_code = 0;
  const RunArguments preloaded = split_at_preloaded(arguments);
  const RunArguments split = split_at_program(preloaded.own);
  add_run_command(app, split.program, exit_code);
  add_preload_command(app, preloaded.program, exit_code);
  add_bench_command(app, exit_code);
  add_doctor_command(app, exit_code);
  add_selftest_command(app, exit_code);
  add_settings_command(app, exit_code);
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
