#include "bench/startup.hpp"

#include <fmt/format.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <string>
#include <vector>

#include "bench/output.hpp"
#include "bench/rank.hpp"
#include "bench/work/clock.hpp"
#include "run/descriptor.hpp"
#include "run/report.hpp"

namespace warpline::bench {
namespace {

constexpr std::size_t kLeastLaunches = 3;

struct Finished {
  int status = 0;
  std::string output;
};

[[noreturn]] void become(std::vector<std::string>& command, const tool::Descriptor& output) {
  std::vector<char*> words;
  words.reserve(command.size() + 1);
  for (std::string& word : command) {
    words.push_back(word.data());
  }
  words.push_back(nullptr);
  dup2(output.get(), STDOUT_FILENO);
  execv(words[0], words.data());
  tool::report("cannot start {}", command[0]);
  _exit(kFailedStatus);
}

Finished run_captured(std::vector<std::string> command) {
  tool::Pipe pipe = tool::Pipe::open();
  const pid_t child = tool::checked(fork(), "cannot start a launcher");
  if (child == 0) {
    become(command, pipe.writer);
  }
  pipe.writer.close();
  Finished finished;
  std::array<char, 4096> part{};
  for (ssize_t got = 0; (got = read(pipe.reader.get(), part.data(), part.size())) > 0;) {
    finished.output.append(part.data(), static_cast<std::size_t>(got));
  }
  int wait_status = 0;
  tool::checked(waitpid(child, &wait_status, 0), "cannot wait for the launcher");
  finished.status = WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : kFailedStatus;
  return finished;
}

/// A new process is the launcher, so that loading it counts, as it does for a user.
Finished launch_once(int ranks) {
  Arguments arguments;
  arguments.test = name_of(Test::kStartup);
  arguments.ranks = fmt::to_string(ranks);
  arguments.json = true;
  arguments.launched_at = fmt::format("{:.9f}", now_s());
  return run_captured(command_line(arguments));
}

}  // namespace

int measure_startup(const Settings& settings) {
  std::signal(SIGCHLD, SIG_DFL);  // If it was ignored, the launchers' statuses would be lost.
  const int ranks = settings.ranks.value_or(kDefaultRanks);
  const double end_s = now_s() + settings.plan.seconds;
  std::vector<double> times_us;
  std::vector<double> resident;
  Row row;
  while (times_us.size() < kLeastLaunches || now_s() < end_s) {
    const Finished finished = launch_once(ranks);
    if (finished.status != 0) {
      return finished.status;
    }
    row = read_startup_row(finished.output);
    times_us.push_back(row.median_us);
    resident.push_back(static_cast<double>(row.resident_bytes));
  }
  row.batches = times_us.size();
  row.median_us = percentile(times_us, 0.5);
  row.p99_us = percentile(times_us, 0.99);
  row.resident_bytes = static_cast<std::size_t>(percentile(resident, 0.5));
  Output(settings, ranks).print(row);
  return 0;
}

}  // namespace warpline::bench
