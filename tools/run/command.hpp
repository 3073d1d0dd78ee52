// The command line of `warpline run`.
#pragma once

#include <span>

namespace CLI {  // NOLINT(readability-identifier-naming): CLI11's name.
class App;
}

namespace warpline::tool {

struct RunArguments {
  std::span<char*> own;      ///< For the parser.
  std::span<char*> program;  ///< PROGRAM and its arguments; empty for other subcommands.
};

/// Keeps PROGRAM's arguments from the parser, which gives words such as "--", "++" and "[a,b]"
/// meanings of its own.
RunArguments split_at_program(std::span<char*> arguments);

/// Adds the subcommand, which runs `program` during parsing and stores its status in `exit_code`.
void add_run_command(CLI::App& app, std::span<char*> program, int& exit_code);

}  // namespace warpline::tool
