#include "bench/command.hpp"

#include <CLI/CLI.hpp>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "bench/rank.hpp"
#include "bench/report.hpp"
#include "bench/settings.hpp"
#include "bench/startup.hpp"
#include "run/launcher.hpp"
#include "run/scoped_variable.hpp"

namespace warpline::tool {
namespace {

constexpr const char* kTests = R"(Tests:
  latency    Half a round trip of blocking sends and receives
  bandwidth  A window of 64 messages, then a reply
  match      The cost of a message when many receives are posted; the sizes are queue depths
  halo       The 26 sides of a cube, both ways at once; the sizes are its cells along an edge
  startup    The time from launch to the first message, and the resident memory of a rank
  put-latency  Half a round trip of puts
  put, get   64 of them, then a flush
  paged      One get of up to 65,536 scattered pages; the sizes are those of a page
  allreduce, allgather, alltoall, broadcast, barrier
             One collective of all the ranks; the sizes are those of a rank's part

The command starts its own ranks, or joins the job that it was started in.
It exits with 1 if a rank fails, 2 on bad input, and 3 if there is no GPU for --memory cuda.)";

/// A report that names no test has both of its curves.
std::vector<bench::Settings> interpret_each_test(bench::Arguments arguments) {
  if (!arguments.test.empty()) {
    return {bench::interpret(arguments)};
  }
  if (!arguments.report) {
    throw std::runtime_error("bench needs a test or --report; see --help");
  }
  std::vector<bench::Settings> tests;
  for (const bench::Test test : {bench::Test::kLatency, bench::Test::kBandwidth}) {
    arguments.test = bench::name_of(test);
    tests.push_back(bench::interpret(arguments));
  }
  return tests;
}

int measure_here(const std::vector<bench::Settings>& tests, const bench::Arguments& arguments) {
  std::string rows;
  for (bench::Settings settings : tests) {
    settings.kept_rows = arguments.report ? &rows : nullptr;
    const int status =
        settings.in_job ? bench::run_rank(settings) : bench::measure_startup(settings);
    if (status != 0) {
      return status;
    }
  }
  if (!rows.empty()) {  // Only rank 0 has any.
    bench::write_report(*arguments.report, bench::describe_this_run() + rows);
  }
  return 0;
}

int run_bench(const bench::Arguments& arguments, std::size_t options_given) {
  if (arguments.rows) {
    if (!arguments.report || options_given != 2) {
      throw std::runtime_error("--rows measures nothing: it needs --report, and takes no more");
    }
    if (std::error_code absent;
        std::filesystem::equivalent(*arguments.report, *arguments.rows, absent)) {
      throw std::runtime_error("--report would overwrite the file of --rows");
    }
    bench::write_report(*arguments.report, bench::read_rows(*arguments.rows));
    return 0;
  }
  const std::vector<bench::Settings> tests = interpret_each_test(arguments);
  const bench::Settings& settings = tests.back();
  std::optional<ScopedVariable> transport;
  if (arguments.transport) {
    transport.emplace("WARPLINE_TRANSPORT", *arguments.transport);
  }
  if (settings.cuda && !bench::find_cuda_driver()) {
    return bench::kNoGpuStatus;
  }
  if (arguments.report && !settings.in_job) {
    bench::require_writable(*arguments.report);
  }
  if (settings.in_job || (settings.plan.test == bench::Test::kStartup && !settings.launched_s)) {
    return measure_here(tests, arguments);
  }
  bench::require_host_memory(settings, settings.ranks.value_or(bench::kDefaultRanks));
  Launch job;
  job.ranks = settings.ranks.value_or(bench::kDefaultRanks);
  job.command = bench::command_line(arguments);
  return launch(job);
}

}  // namespace

void add_bench_command(CLI::App& app, int& exit_code) {
  const auto arguments = std::make_shared<bench::Arguments>();
  CLI::App* command = app.add_subcommand("bench", "Measure messages between ranks");
  // Values stay text here, and interpret() reads them as people type them.
  const auto add = [command](const char* name, std::optional<std::string>& value, const char* form,
                             const char* help) {
    return command
        ->add_option_function<std::string>(
            name, [&value](const std::string& text) { value = text; }, help)
        ->type_name(form);
  };
  command->add_option("test", arguments->test, "One of the tests below");
  add("--sizes", arguments->sizes, "LIST", "Message sizes or queue depths, such as 8,64K,1M");
  add("--memory", arguments->memory, "KIND", "Where the buffers are: host (default) or cuda");
  add("--transport", arguments->transport, "NAME", "Sets WARPLINE_TRANSPORT");
  add("--protocol", arguments->protocol, "NAME", "auto (default), inline, buffered or direct");
  add("--ranks", arguments->ranks, "N", "How many ranks; pairs run at once (default 2)");
  add("--time", arguments->time, "TIME", "How long to measure each row (default 0.2s)");
  add("--quiet", arguments->quiet, "TIME", "An untimed pause before each round trip or window");
  add("--from", arguments->from, "STARTER",
      "What starts the messages: host (default), stream, graph or kernel");
  add("--compute", arguments->compute, "TIME",
      "The GPU computes this long before each send; 0 is an empty kernel");
  add("--steps", arguments->steps, "N",
      "Round trips, halos or collectives in a graph (default 100), or windows (1)");
  // For startup: the monotonic clock, in seconds, just before this command was started.
  add("--launched-at", arguments->launched_at, "SECONDS", "")->group("");
  command->add_flag("--channel", arguments->channel, "Use channels instead of tagged messages");
  command->add_flag("--touch", arguments->touch, "Write each message, and read it on arrival");
  command->add_flag("--validate", arguments->validate, "Check every byte of every message");
  command->add_flag("--json", arguments->json, "Print a JSON object for each row");
  add("--report", arguments->report, "FILE",
      "Write a page of curves in HTML; with no test, of latency and bandwidth");
  add("--rows", arguments->rows, "FILE",
      "Measure nothing, and report the rows that --json printed");
  command->footer(kTests);
  command->callback([arguments, command, &exit_code] {
    exit_code = run_bench(*arguments, command->parse_order().size());
  });
}

}  // namespace warpline::tool
