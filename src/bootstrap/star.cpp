// The bootstrap from an id: every rank sends its part to rank 0, which sends the whole back, or
// else the reason why the comm cannot be made.
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <vector>

#include "base/error.hpp"
#include "bootstrap/bootstrap.hpp"
#include "sys/lobby.hpp"
#include "sys/socket.hpp"

namespace wpl {
namespace {

using namespace std::chrono_literals;

/// Connections that may wait in the lobby beside those of the real ranks.
constexpr std::size_t kStrangers = 64;

/// Rank 0's answer. This layout is the same in every version.
struct Verdict {
  wpl_status status = WPL_OK;
  std::array<char, 508> text{};
};
static_assert(sizeof(Verdict) == 512);

class Star final : public Bootstrap {
 public:
  Star(const CommId& id, int own_rank, int ranks)
      : Bootstrap(own_rank, ranks), name_("warpline-" + id.name.hex()), password_(id.password) {}

  void allgather(std::span<const std::byte> mine, std::span<std::byte> all,
                 const Deadline& deadline) override {
    if (rank != 0) {
      visit(mine, all, deadline);
      return;
    }
    std::copy(mine.begin(), mine.end(), all.begin());
    try {
      gather(mine.size(), all, deadline);
    } catch (const Error& error) {
      Verdict refusal{error.status()};
      std::string_view(error.what()).copy(refusal.text.data(), refusal.text.size() - 1);
      tell_all(bytes_of(refusal), Deadline(0s));
      throw;
    }
    tell_all(bytes_of(Verdict{}), deadline);
    tell_all(all, deadline);
  }

 private:
  struct Visitor {
    Fd socket;
    int rank;
  };

  void gather(std::size_t part_bytes, std::span<std::byte> all, const Deadline& deadline) {
    Fd listener = try_listen_local(name_);
    if (!listener) {
      throw Error(WPL_ERR_INVALID, "two ranks claim to be rank 0 of this comm id");
    }
    Lobby lobby(std::move(listener), password_, static_cast<std::size_t>(size) + kStrangers);
    std::vector<pollfd> departures;
    while (static_cast<int>(visitors_.size()) < size - 1) {
      std::optional<Lobby::Guest> guest = lobby.admit(deadline, departures);
      if (!guest) {
        explain_absence(departures, lobby, deadline);
      }
      const Greeting greeting = guest->greeting;
      const bool repeated = has_joined(greeting.rank);
      const Fd& socket =
          visitors_.emplace_back(Visitor{std::move(guest->socket), greeting.rank}).socket;
      check(greeting, repeated);
      const auto part =
          all.subspan(static_cast<std::size_t>(greeting.rank) * part_bytes, part_bytes);
      if (read_all(socket, part, deadline) != Exchange::kDone) {
        throw Error(WPL_ERR_PEER_LOST, "rank {} left during start-up", greeting.rank);
      }
      departures.push_back({socket.get(), POLLIN, 0});
    }
  }

  [[nodiscard]] bool has_joined(int other) const {
    return other == 0 || std::any_of(visitors_.begin(), visitors_.end(),
                                     [&](const Visitor& visitor) { return visitor.rank == other; });
  }

  void check(const Greeting& greeting, bool repeated) const {
    if (greeting.version != kWireVersion) {
      throw Error(WPL_ERR_PROTOCOL, "rank {} speaks wire version {}, and rank 0 version {}",
                  greeting.rank, greeting.version, kWireVersion);
    }
    if (greeting.size != size || greeting.rank < 0 || greeting.rank >= size) {
      throw Error(WPL_ERR_INVALID, "rank {} says that the comm's size is {}, and rank 0 says {}",
                  greeting.rank, greeting.size, size);
    }
    if (repeated) {
      throw Error(WPL_ERR_INVALID, "two ranks claim to be rank {}", greeting.rank);
    }
  }

  [[noreturn]] void explain_absence(std::span<const pollfd> departures, const Lobby& lobby,
                                    const Deadline& deadline) const {
    std::vector<int> missing;
    for (int other = 0; other < size; ++other) {
      if (!has_joined(other)) {
        missing.push_back(other);
      }
    }
    constexpr std::size_t kMostNamed = 16;
    const std::string absent =
        fmt::format("rank{} {}{}", missing.size() == 1 ? "" : "s",
                    fmt::join(std::span(missing).first(std::min(missing.size(), kMostNamed)), ", "),
                    missing.size() > kMostNamed ? " and more" : "");
    for (std::size_t i = 0; i < departures.size() && !deadline.passed(); ++i) {
      if (departures[i].revents != 0) {
        throw Error(WPL_ERR_PEER_LOST, "rank {} left during start-up, while {} had yet to join",
                    visitors_[i].rank, absent);
      }
    }
    throw Error(WPL_ERR_TIMEOUT, "{} did not join within {}{}", absent, deadline.describe(),
                lobby.wrong_secrets() != 0 ? "; somebody came with the wrong secret" : "");
  }

  /// A rank that has gone meanwhile is found out when the transports connect.
  void tell_all(std::span<const std::byte> data, const Deadline& deadline) const {
    for (const Visitor& visitor : visitors_) {
      static_cast<void>(write_all(visitor.socket, data, deadline));
    }
  }

  [[nodiscard]] Fd connect(const Deadline& deadline) const {
    for (Duration pause = 50us;; pause = std::min<Duration>(pause * 5 / 4, 20ms)) {
      if (Fd socket = try_connect_local(name_, deadline)) {
        return socket;
      }
      if (deadline.passed()) {
        throw Error(WPL_ERR_TIMEOUT,
                    "rank 0 did not appear within {}; it needs the same comm id, machine and "
                    "network namespace",
                    deadline.describe());
      }
      poll_for({}, std::min(pause, deadline.left()));
    }
  }

  void visit(std::span<const std::byte> mine, std::span<std::byte> all, const Deadline& deadline) {
    const Fd socket = connect(deadline);
    const Greeting greeting{.rank = rank, .size = size, .secret = password_};
    // If rank 0 has hung up it may have left its reason, so the writes' results do not matter.
    static_cast<void>(write_all(socket, bytes_of(greeting), deadline));
    static_cast<void>(write_all(socket, mine, deadline));
    // Rank 0 knows who is missing, and its deadline is likely to be near ours.
    const Deadline patient(deadline.left() + 250ms);
    Verdict verdict;
    Exchange result = read_all(socket, writable_bytes_of(verdict), patient);
    if (result == Exchange::kDone && verdict.status < 0) {
      verdict.text.back() = '\0';
      throw Error(verdict.status, "{}", verdict.text.data());
    }
    if (result == Exchange::kDone) {
      result = read_all(socket, all, patient);
    }
    if (result == Exchange::kClosed) {
      throw Error(WPL_ERR_PEER_LOST,
                  "rank 0 hung up: it has ended, or the secret in our comm id is wrong");
    }
    if (result == Exchange::kTimedOut) {
      throw Error(WPL_ERR_TIMEOUT, "rank 0 was still waiting for other ranks to join after {}",
                  deadline.describe());
    }
  }

  std::string name_;
  Secret password_;
  std::vector<Visitor> visitors_;
};

}  // namespace

std::unique_ptr<Bootstrap> bootstrap_from_id(const CommId& id, int rank, int size) {
  return std::make_unique<Star>(id, rank, size);
}

}  // namespace wpl
