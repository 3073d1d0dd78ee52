// Works out from the environment which launcher started this process.
#include <unistd.h>

#include <cstdlib>
#include <initializer_list>
#include <map>
#include <mutex>

#include "base/error.hpp"
#include "base/parse.hpp"
#include "bootstrap/bootstrap.hpp"
#include "bootstrap/star.hpp"
#include "sys/lineage.hpp"

namespace wpl {
namespace {

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): we never set any.
  return trim(value != nullptr ? value : "");
}

template <class Parse>
auto parse_variable(const char* name, Parse parse) {
  if (variable(name).empty()) {
    throw Error(WPL_ERR_INVALID,
                "{} is not set; a rank needs WARPLINE_RANK and WARPLINE_SIZE, and either the "
                "WARPLINE_JOB of `warpline run` or WARPLINE_ROOT and WARPLINE_SECRET",
                name);
  }
  try {
    return parse(variable(name));
  } catch (const Error& error) {
    throw Error(error.status(), "bad {}: {}", name, error.what());
  }
}

int count_variable(const char* name, int least, int most) {
  return parse_variable(name, [&](std::string_view text) {
    return static_cast<int>(
        parse_count(text, static_cast<std::uint64_t>(least), static_cast<std::uint64_t>(most)));
  });
}

/// Takes the place in a job that the named variables describe, and returns how many comms this
/// process has begun there. Returns none in a descendant of the process that has the place: it
/// inherits the variables, but it is not the rank. A wrapper script takes no place, and a program
/// that has ended leaves its place to the next.
std::optional<std::uint64_t> take_place(std::initializer_list<const char*> variables) {
  struct Place {
    pid_t process;
    std::uint64_t comms;
  };
  static std::mutex mutex;
  static auto& places = *new std::map<std::string, Place>;

  std::string description;
  for (const char* name : variables) {
    description += fmt::format("{}={}\n", name, variable(name));
  }
  const std::lock_guard lock(mutex);
  if (!places.contains(description)) {
    const Secret mark = Secret::from_phrase(description);
    if (has_marked_ancestor(mark)) {
      return std::nullopt;
    }
    mark_process(mark);
  }
  Place& place = places.try_emplace(description, Place{::getpid(), 0}).first->second;
  return place.process == ::getpid() ? std::optional(place.comms++) : std::nullopt;
}

std::unique_ptr<Bootstrap> alone() { return bootstrap_from_id(CommId::create(), 0, 1); }

std::unique_ptr<Bootstrap> as_child_of_rank(const Settings& settings) {
  Log(settings.log)
      .warn("an ancestor of this process is the job's rank, so this comm has one rank");
  return alone();
}

std::unique_ptr<Bootstrap> from_job(int rank, int size, const Settings& settings) {
  const CommId id = parse_variable("WARPLINE_JOB", CommId::parse);
  const std::optional<std::uint64_t> comm = take_place({"WARPLINE_JOB", "WARPLINE_RANK"});
  return comm ? bootstrap_from_id(id.for_comm(*comm), rank, size) : as_child_of_rank(settings);
}

Secret parse_secret(std::string_view phrase) {
  constexpr std::size_t kFewestCharacters = 8;
  if (phrase.size() < kFewestCharacters) {
    throw Error(WPL_ERR_INVALID, "expected at least {} characters, the same on every rank",
                kFewestCharacters);
  }
  return Secret::from_phrase(phrase);
}

std::unique_ptr<Bootstrap> from_root(int rank, int size, const Settings& settings) {
  HostAndPort root = parse_variable("WARPLINE_ROOT", HostAndPort::parse);
  const Secret password = parse_variable("WARPLINE_SECRET", parse_secret);
  if (!take_place({"WARPLINE_ROOT", "WARPLINE_SECRET", "WARPLINE_SIZE", "WARPLINE_RANK"})) {
    return as_child_of_rank(settings);
  }
  return bootstrap_at_rank_0(meeting_point_at(std::move(root), password), rank, size);
}

/// Module files and CMake users set NAME_ROOT to the folder in which a package is installed.
bool is_install_prefix(std::string_view root) {
  return root.find('/') != std::string_view::npos ? root.find("://") == std::string_view::npos
                                                  : is_one_of(root, ". .. ~");
}

/// Without this check, each of the launcher's processes would quietly be a job of its own.
void refuse_launchers_without_pmix() {
  for (const char* name : {"SLURM_STEP_NUM_TASKS", "PMI_SIZE"}) {
    if (!variable(name).empty() && variable(name) != "1") {
      throw Error(WPL_ERR_UNSUPPORTED,
                  "{} is {}, but the launcher offers no PMIx; use srun --mpi=pmix or Open MPI's "
                  "mpirun, or set WARPLINE_ROOT",
                  name, variable(name));
    }
  }
  // The Python package joins torchrun's job by itself, and marks its ranks' children.
  const std::string_view ranks = variable("WORLD_SIZE");
  if (!variable("TORCHELASTIC_RUN_ID").empty() && !ranks.empty() && ranks != "1" &&
      variable("WARPLINE_JOINED").empty()) {
    throw Error(WPL_ERR_UNSUPPORTED,
                "WORLD_SIZE is {}, but only the Python package can join a job of torchrun's; pass "
                "the ranks an id, or set WARPLINE_ROOT",
                ranks);
  }
}

}  // namespace

std::unique_ptr<Bootstrap> bootstrap_from_environment(const Settings& settings,
                                                      const Deadline& deadline) {
  const std::string_view root = variable("WARPLINE_ROOT");
  const bool has_root = !root.empty();
  const bool has_job = !variable("WARPLINE_JOB").empty();
  if ((has_root && !is_install_prefix(root)) || has_job || !variable("WARPLINE_RANK").empty() ||
      !variable("WARPLINE_SIZE").empty()) {
    const int size = count_variable("WARPLINE_SIZE", 1, kMostRanks);
    const int rank = count_variable("WARPLINE_RANK", 0, size - 1);
    return has_root && !has_job ? from_root(rank, size, settings) : from_job(rank, size, settings);
  }
  if (!variable("PMIX_NAMESPACE").empty()) {
    const std::optional<std::uint64_t> comm = take_place({"PMIX_NAMESPACE", "PMIX_RANK"});
    return comm ? bootstrap_from_pmix(*comm, settings, deadline) : as_child_of_rank(settings);
  }
  refuse_launchers_without_pmix();
  return alone();
}

}  // namespace wpl
