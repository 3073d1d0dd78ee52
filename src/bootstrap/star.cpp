// The bootstrap with no launcher's help: every rank sends its part to rank 0, which sends the whole
// back, or else the reason why the comm cannot be made.
#include "bootstrap/star.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <vector>

#include "base/bytes.hpp"
#include "base/error.hpp"
#include "sys/acceptor.hpp"
#include "sys/socket.hpp"

namespace wpl {
namespace {

using namespace std::chrono_literals;

/// Rank 0's reply to each allgather. This layout is the same in every version.
struct RootReply {
  wpl_status status = WPL_OK;
  std::array<char, 508> text{};
};
static_assert(sizeof(RootReply) == 512);

Error error_in(RootReply reply) {
  if (reply.status > 0 || reply.status < WPL_ERR_PROTOCOL || reply.text.front() == '\0') {
    return {WPL_ERR_PROTOCOL, "rank 0 sent a malformed answer during start-up"};
  }
  reply.text.back() = '\0';
  return {reply.status, "{}", reply.text.data()};
}

class Star final : public Bootstrap {
 public:
  Star(std::unique_ptr<MeetingPoint> point, int own_rank, int ranks)
      : Bootstrap(own_rank, ranks), point_(std::move(point)) {}

  [[nodiscard]] bool has_more_exchanges() const noexcept override { return true; }

  void allgather(std::span<const std::byte> mine, std::span<std::byte> all,
                 const Deadline& deadline) override {
    if (rank != 0) {
      exchange_with_root(mine, all, deadline);
      return;
    }
    std::copy(mine.begin(), mine.end(), all.begin());
    try {
      members_.empty() ? admit_all(mine.size(), all, deadline)
                       : gather_again(mine.size(), all, deadline);
    } catch (const Error& error) {
      RootReply refusal{error.status()};
      std::string_view(error.what()).copy(refusal.text.data(), refusal.text.size() - 1);
      send_to_all(bytes_of(refusal), Deadline(0s));
      throw;
    }
    send_to_all(bytes_of(RootReply{}), deadline);
    send_to_all(all, deadline);
  }

 private:
  struct Member {
    Fd socket;
    int rank;
  };

  static std::span<std::byte> part_of(int other, std::size_t part_bytes, std::span<std::byte> all) {
    return all.subspan(static_cast<std::size_t>(other) * part_bytes, part_bytes);
  }

  void admit_all(std::size_t part_bytes, std::span<std::byte> all, const Deadline& deadline) {
    if (size == 1) {
      return;
    }
    Acceptor acceptor(point_->listen(deadline), point_->password, static_cast<std::size_t>(size));
    std::vector<pollfd> hang_ups;
    joined_.assign(static_cast<std::size_t>(size), false);
    joined_[0] = true;
    while (static_cast<int>(members_.size()) < size - 1) {
      std::optional<Acceptor::Admitted> admitted = acceptor.admit(deadline, hang_ups);
      if (!admitted) {
        explain_absence(hang_ups, acceptor, deadline);
      }
      if (try_admit(acceptor, std::move(*admitted), part_bytes, all, deadline)) {
        hang_ups.push_back({members_.back().socket.get(), POLLIN, 0});
      }
    }
  }

  /// A rank that tried several of our addresses hangs up on all but one.
  bool try_admit(Acceptor& acceptor, Acceptor::Admitted admitted, std::size_t part_bytes,
                 std::span<std::byte> all, const Deadline& deadline) {
    const Greeting& greeting = admitted.greeting;
    std::vector<std::byte> part(greeting.version == kWireVersion ? part_bytes : 0);
    if (!acceptor.try_welcome(admitted.socket) ||
        read_all(admitted.socket, part, deadline) != Exchange::kDone) {
      return false;
    }
    point_->on_admitted(admitted.socket);
    members_.push_back({std::move(admitted.socket), greeting.rank});
    check(greeting);
    joined_[static_cast<std::size_t>(greeting.rank)] = true;
    std::copy(part.begin(), part.end(), part_of(greeting.rank, part_bytes, all).begin());
    return true;
  }

  void gather_again(std::size_t part_bytes, std::span<std::byte> all,
                    const Deadline& deadline) const {
    for (const Member& member : members_) {
      const Exchange result =
          read_all(member.socket, part_of(member.rank, part_bytes, all), deadline);
      if (result != Exchange::kDone) {
        throw Error(result == Exchange::kClosed ? WPL_ERR_PEER_LOST : WPL_ERR_TIMEOUT,
                    "rank {} failed during start-up", member.rank);
      }
    }
  }

  [[nodiscard]] bool has_joined(int other) const {
    return joined_[static_cast<std::size_t>(other)];
  }

  void check(const Greeting& greeting) const {
    if (greeting.version != kWireVersion) {
      throw Error(WPL_ERR_PROTOCOL, "rank {} speaks wire version {}, and rank 0 version {}",
                  greeting.rank, greeting.version, kWireVersion);
    }
    if (greeting.size != size || greeting.rank < 0 || greeting.rank >= size) {
      throw Error(WPL_ERR_INVALID, "rank {} says that the comm's size is {}, and rank 0 says {}",
                  greeting.rank, greeting.size, size);
    }
    if (has_joined(greeting.rank)) {
      throw Error(WPL_ERR_INVALID, "two ranks claim to be rank {}", greeting.rank);
    }
  }

  [[noreturn]] void explain_absence(std::span<const pollfd> hang_ups, const Acceptor& acceptor,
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
    for (std::size_t i = 0; i < hang_ups.size() && !deadline.passed(); ++i) {
      if (hang_ups[i].revents != 0) {
        throw Error(WPL_ERR_PEER_LOST, "rank {} left during start-up, while {} had yet to join",
                    members_[i].rank, absent);
      }
    }
    throw Error(WPL_ERR_TIMEOUT, "{} did not join within {}{}", absent, deadline.describe(),
                acceptor.wrong_secrets() != 0 ? "; somebody came with the wrong secret"
                                              : point_->explain_absence());
  }

  /// A rank that has gone meanwhile is found out when the transports connect.
  void send_to_all(std::span<const std::byte> data, const Deadline& deadline) const {
    for (const Member& member : members_) {
      static_cast<void>(write_all(member.socket, data, deadline));
    }
  }

  void exchange_with_root(std::span<const std::byte> mine, std::span<std::byte> all,
                          const Deadline& deadline) {
    if (!to_rank_0_) {
      to_rank_0_ = point_->connect(rank, size, deadline);
    }
    const Fd& socket = to_rank_0_;
    // If rank 0 has hung up it may have left its reason, so the write's result does not matter.
    static_cast<void>(write_all(socket, mine, deadline));
    // Rank 0 knows who is missing, and its deadline is likely to be near ours.
    const Deadline patient(deadline.left() + 250ms);
    RootReply reply;
    Exchange result = read_all(socket, writable_bytes_of(reply), patient);
    if (result == Exchange::kDone && reply.status != WPL_OK) {
      throw error_in(reply);
    }
    if (result == Exchange::kDone) {
      result = read_all(socket, all, patient);
    }
    if (result == Exchange::kClosed) {
      throw Error(WPL_ERR_PEER_LOST, "rank 0 left during start-up");
    }
    if (result == Exchange::kTimedOut) {
      throw Error(WPL_ERR_TIMEOUT, "rank 0 was still waiting for other ranks to join after {}",
                  deadline.describe());
    }
  }

  std::unique_ptr<MeetingPoint> point_;
  Fd to_rank_0_;
  std::vector<Member> members_;
  std::vector<bool> joined_;
};

}  // namespace

std::unique_ptr<Bootstrap> bootstrap_at_rank_0(std::unique_ptr<MeetingPoint> point, int rank,
                                               int size) {
  return std::make_unique<Star>(std::move(point), rank, size);
}

}  // namespace wpl
