// The command line of `warpline bench`.
#pragma once

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}

namespace warpline::tool {

/// Adds the subcommand. When it runs, it sets `exit_code`, or throws on bad input.
void add_bench_command(CLI::App& app, int& exit_code);

}  // namespace warpline::tool
