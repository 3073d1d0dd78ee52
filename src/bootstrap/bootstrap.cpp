#include "bootstrap/bootstrap.hpp"

#include <atomic>
#include <cstdlib>

#include "base/error.hpp"
#include "base/parse.hpp"

namespace wpl {
namespace {

constexpr std::string_view kIdPrefix = "wpl1";

class UserBootstrap final : public Bootstrap {
 public:
  UserBootstrap(wpl_allgather_fn function, void* user, int own_rank, int ranks)
      : Bootstrap(own_rank, ranks), function_(function), user_(user) {}

  void allgather(std::span<const std::byte> mine, std::span<std::byte> all,
                 const Deadline& /*deadline*/) override {
    if (const int result = function_(mine.data(), all.data(), mine.size(), user_); result != 0) {
      throw Error(WPL_ERR_SYSTEM, "the caller's allgather function failed with {}", result);
    }
  }

 private:
  wpl_allgather_fn function_;
  void* user_;
};

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): we never set any.
  return trim(value != nullptr ? value : "");
}

template <class Parse>
auto parse_variable(const char* name, Parse parse) {
  if (variable(name).empty()) {
    throw Error(WPL_ERR_INVALID,
                "{} is not set; a launcher sets WARPLINE_RANK, WARPLINE_SIZE and WARPLINE_JOB",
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

}  // namespace

Bootstrap::Bootstrap(int own_rank, int ranks) : rank(own_rank), size(ranks) {
  if (size < 1 || size > kMostRanks) {
    throw Error(WPL_ERR_INVALID, "the size is {}, but a comm has from 1 to {} ranks", size,
                kMostRanks);
  }
  if (rank < 0 || rank >= size) {
    throw Error(WPL_ERR_INVALID, "there is no rank {} in a comm of size {}", rank, size);
  }
}

CommId CommId::create() { return {Secret::random(), Secret::random()}; }

// The text is never repeated in an error, because it holds the password.
CommId CommId::parse(std::string_view text) {
  const std::vector<std::string_view> parts = split(text, "-");
  if (!parts.empty() && parts[0].starts_with("wpl") && parts[0] != kIdPrefix) {
    throw Error(WPL_ERR_PROTOCOL, "the comm id was made by another version of Warpline");
  }
  if (parts.size() == 3 && parts[0] == kIdPrefix) {
    const std::optional<Secret> name = Secret::from_hex(parts[1]);
    const std::optional<Secret> password = Secret::from_hex(parts[2]);
    if (name && password) {
      return {*name, *password};
    }
  }
  throw Error(WPL_ERR_INVALID, "the comm id is not the whole text that wpl_comm_id_create made");
}

std::string CommId::text() const {
  return fmt::format("{}-{}-{}", kIdPrefix, name.hex(), password.hex());
}

std::unique_ptr<Bootstrap> bootstrap_from_allgather(wpl_allgather_fn allgather, void* user,
                                                    int rank, int size) {
  return std::make_unique<UserBootstrap>(allgather, user, rank, size);
}

std::unique_ptr<Bootstrap> bootstrap_from_environment() {
  if (variable("WARPLINE_RANK").empty() && variable("WARPLINE_SIZE").empty() &&
      variable("WARPLINE_JOB").empty()) {
    return bootstrap_from_id(CommId::create(), 0, 1);
  }
  const int size = count_variable("WARPLINE_SIZE", 1, kMostRanks);
  const int rank = count_variable("WARPLINE_RANK", 0, size - 1);
  CommId id = parse_variable("WARPLINE_JOB", CommId::parse);
  // Each comm of the job meets under a name of its own.
  static std::atomic<std::uint64_t> comms{0};
  id.name.words[1] += comms++;
  return bootstrap_from_id(id, rank, size);
}

}  // namespace wpl
