// Works out from the environment which launcher started this process.
#include <atomic>
#include <cstdlib>

#include "base/error.hpp"
#include "base/parse.hpp"
#include "bootstrap/bootstrap.hpp"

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

std::unique_ptr<Bootstrap> from_job(int rank, int size) {
  CommId id = parse_variable("WARPLINE_JOB", CommId::parse);
  // Each comm of the job meets under a name of its own.
  static std::atomic<std::uint64_t> comms{0};
  id.name.words[1] += comms++;
  return bootstrap_from_id(id, rank, size);
}

Secret parse_secret(std::string_view phrase) {
  constexpr std::size_t kFewestCharacters = 8;
  if (phrase.size() < kFewestCharacters) {
    throw Error(WPL_ERR_INVALID, "expected at least {} characters, the same on every rank",
                kFewestCharacters);
  }
  return Secret::from_phrase(phrase);
}

// One comm after another can use the same port: no rank finishes one before its listener is closed.
std::unique_ptr<Bootstrap> from_root(int rank, int size) {
  const CommId id{{},
                  parse_variable("WARPLINE_SECRET", parse_secret),
                  parse_variable("WARPLINE_ROOT", resolve)};
  Fd listener;
  if (rank == 0 && size > 1) {
    // A machine's own name often resolves to loopback on that machine alone.
    const std::string_view root = variable("WARPLINE_ROOT");
    const Endpoint& first = id.endpoints.at(0);
    const bool meant_loopback = first.is_loopback() && (Endpoint::from_text(root) ||
                                                        normalise(root).starts_with("localhost"));
    listener = listen_tcp(first.port, meant_loopback ? &first : nullptr);
  }
  return bootstrap_at_rank_0(id, rank, size, std::move(listener), true);
}

/// Else each of the launcher's processes would quietly be a job of its own.
void refuse_launchers_without_pmix() {
  for (const char* name : {"SLURM_STEP_NUM_TASKS", "PMI_SIZE"}) {
    if (!variable(name).empty() && variable(name) != "1") {
      throw Error(WPL_ERR_UNSUPPORTED,
                  "{} is {}, but the launcher offers no PMIx; use srun --mpi=pmix or Open MPI's "
                  "mpirun, or set WARPLINE_ROOT",
                  name, variable(name));
    }
  }
}

}  // namespace

std::unique_ptr<Bootstrap> bootstrap_from_environment() {
  const bool has_root = !variable("WARPLINE_ROOT").empty();
  const bool has_job = !variable("WARPLINE_JOB").empty();
  if (has_root || has_job || !variable("WARPLINE_RANK").empty() ||
      !variable("WARPLINE_SIZE").empty()) {
    const int size = count_variable("WARPLINE_SIZE", 1, kMostRanks);
    const int rank = count_variable("WARPLINE_RANK", 0, size - 1);
    return has_root && !has_job ? from_root(rank, size) : from_job(rank, size);
  }
  if (!variable("PMIX_NAMESPACE").empty()) {
    return bootstrap_from_pmix();
  }
  refuse_launchers_without_pmix();
  return bootstrap_from_id(CommId::create(), 0, 1);
}

}  // namespace wpl
