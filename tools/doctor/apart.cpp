#include "doctor/apart.hpp"

#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <optional>
#include <thread>

#include "doctor/text.hpp"
#include "run/descriptor.hpp"

namespace warpline::doctor {
namespace {

/// CUDA takes several seconds to start on each of a large machine's GPUs.
constexpr std::chrono::seconds kWorkLimit{120};
constexpr std::chrono::seconds kTimeToLeave{3};

tool::Descriptor make_sheet() {
  tool::Descriptor sheet(tool::checked(memfd_create("doctor", 0), "cannot make a file in memory"));
  fcntl(sheet.get(), F_SETFL, O_APPEND);  // Several ranks write to it.
  return sheet;
}

std::string read_sheet(const tool::Descriptor& sheet) {
  std::string text;
  std::array<char, 4096> part{};
  for (ssize_t got = 0;
       (got = pread(sheet.get(), part.data(), part.size(), static_cast<off_t>(text.size()))) > 0;) {
    text.append(part.data(), static_cast<std::size_t>(got));
  }
  return text;
}

[[noreturn]] void become_worker(const std::function<int()>& work, int output, int errors) {
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  dup2(output, STDOUT_FILENO);
  dup2(errors, STDERR_FILENO);
  int status = 1;
  try {
    status = work();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
  }
  _exit(status);
}

std::optional<int> wait_for_end(pid_t child, std::chrono::seconds limit) {
  const auto deadline = std::chrono::steady_clock::now() + limit;
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    if (std::chrono::steady_clock::now() > deadline) {
      return std::nullopt;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return status;
}

}  // namespace

Outcome run_apart(const std::function<int()>& work) {
  std::signal(SIGCHLD, SIG_DFL);  // If it was ignored, the child's status would be lost.
  const tool::Descriptor output = make_sheet();
  const tool::Descriptor errors = make_sheet();
  const pid_t child = tool::checked(fork(), "cannot start a process");
  if (child == 0) {
    become_worker(work, output.get(), errors.get());
  }
  const std::optional<int> status = wait_for_end(child, kWorkLimit);
  if (!status && kill(child, SIGTERM) == 0 && !wait_for_end(child, kTimeToLeave)) {
    kill(child, SIGKILL);  // One that is stuck in a driver may never end, so it is not awaited.
  }
  Outcome outcome{read_sheet(output), read_sheet(errors), ""};
  if (!status) {
    outcome.failure = fmt::format("it did not end within {} s", kWorkLimit.count());
  } else if (WIFSIGNALED(*status)) {
    outcome.failure = fmt::format("it crashed ({})", strsignal(WTERMSIG(*status)));
  } else if (*status != 0) {
    const std::vector<std::string> lines = tool::split(outcome.errors, "\n");
    outcome.failure = !lines.empty() ? tool::join(lines, "; ")
                                     : fmt::format("it exited with {}", WEXITSTATUS(*status));
  }
  return outcome;
}

}  // namespace warpline::doctor
