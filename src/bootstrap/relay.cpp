#include "bootstrap/relay.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <set>

#include "base/bytes.hpp"
#include "base/error.hpp"
#include "bootstrap/meeting_point.hpp"
#include "bootstrap/star.hpp"
#include "sys/acceptor.hpp"
#include "sys/file_limit.hpp"
#include "sys/interfaces.hpp"
#include "sys/socket.hpp"
#include "sys/thread.hpp"

namespace wpl {
namespace {

/// Nothing says that an id will never be used. So a relay at which no rank waits ends once this
/// many later ones have been started, which it checks at every `kRelayPeriod`.
constexpr std::uint64_t kMostIdleRelays = 256;
constexpr Duration kRelayPeriod = std::chrono::seconds(1);

/// How long a rank that has proved the password may take over its one message.
constexpr Duration kTimeToSend = std::chrono::seconds(10);

/// Returns how many handshakes a relay has room for, since it cannot know the comm's size in
/// advance. Strangers may fill that room, so it leaves the process most of its descriptors.
std::size_t expected_ranks() noexcept {
  constexpr std::size_t kMostRanks = 1024;
  return std::min(kMostRanks, most_descriptors() / 4);
}

std::atomic<std::uint64_t> relays_started{0};

class Relay {
 public:
  Relay(Fd listener, const Secret& password)
      : acceptor_(std::move(listener), password, expected_ranks()) {}

  void run() noexcept try {
    while (!is_done()) {
      if (std::optional<Acceptor::Admitted> admitted = acceptor_.admit(Deadline(kRelayPeriod))) {
        serve(*std::move(admitted));
      }
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the ranks find it gone.
  }

 private:
  [[nodiscard]] bool is_done() const {
    const bool is_forgotten = waiting_.empty() && relays_started - number_ >= kMostIdleRelays;
    return is_forgotten || (size_ != 0 && std::ssize(served_) >= size_);
  }

  /// Every rank sends an id, so that a connection which its rank has given up for another of our
  /// addresses does not count. Only rank 0's has a text. Rank 0 itself refuses a wrong greeting.
  void serve(Acceptor::Admitted admitted) {
    wpl_comm_id id{};
    if (!acceptor_.try_welcome(admitted.socket) ||
        read_all(admitted.socket, writable_bytes_of(id), Deadline(kTimeToSend)) !=
            Exchange::kDone) {
      return;
    }
    if (admitted.greeting.rank == 0 && size_ == 0) {
      id_ = id;
      size_ = admitted.greeting.size;
    }
    waiting_.push_back(std::move(admitted));
    if (size_ != 0) {
      for (const Acceptor::Admitted& each : std::exchange(waiting_, {})) {
        static_cast<void>(write_all(each.socket, bytes_of(id_), Deadline(kTimeToSend)));
        served_.insert(each.greeting.rank);
      }
    }
  }

  const std::uint64_t number_ = ++relays_started;
  Acceptor acceptor_;
  wpl_comm_id id_{};
  int size_ = 0;                             ///< It is 0 until rank 0 has come.
  std::vector<Acceptor::Admitted> waiting_;  ///< The ranks that have come before rank 0.
  std::set<int> served_;
};

/// Listens where the settings' interfaces can be reached, and so not on the network for loopback.
std::pair<CommId, Fd> listen_for_ranks(const Settings& settings) {
  const std::vector<Endpoint> own = own_endpoints(settings.interfaces, 0);
  const bool is_private = std::ranges::all_of(own, &Endpoint::is_loopback);
  const Endpoint loopback = own.empty() ? Endpoint::loopback(0) : own.front();
  Fd listener = listen_tcp(settings.ports, is_private ? &loopback : nullptr);
  CommId id = CommId::create_for(listener, settings);
  if (is_private) {
    id.endpoints = {loopback};
    id.endpoints.front().port = port_of(listener);
  }
  return {std::move(id), std::move(listener)};
}

class RelayedBootstrap final : public Bootstrap {
 public:
  RelayedBootstrap(CommId relay, int own_rank, int ranks, const Settings& settings)
      : Bootstrap(own_rank, ranks), relay_(std::move(relay)), settings_(settings) {}

  [[nodiscard]] bool has_more_exchanges() const noexcept override { return true; }

  void allgather(std::span<const std::byte> mine, std::span<std::byte> all,
                 const Deadline& deadline) override {
    if (!star_) {
      star_ = bootstrap_at_rank_0(find_rank_0(deadline), rank, size);
    }
    star_->allgather(mine, all, deadline);
  }

 private:
  [[nodiscard]] std::unique_ptr<MeetingPoint> find_rank_0(const Deadline& deadline) const {
    if (rank != 0) {
      return meeting_point_of(CommId::parse(ask_relay({}, deadline)), {});
    }
    auto [id, listener] = listen_for_ranks(settings_);
    if (ask_relay(id.text(), deadline) != id.text()) {
      throw Error(WPL_ERR_INVALID, "two ranks claim to be rank 0 of this comm id");
    }
    return meeting_point_of(id, std::move(listener));
  }

  /// Returns the text of rank 0's id.
  [[nodiscard]] std::string ask_relay(std::string_view own_text, const Deadline& deadline) const {
    const Fd socket = connect_to_relay(deadline);
    wpl_comm_id id{};
    own_text.copy(id.text, sizeof id.text - 1);
    Exchange result = write_all(socket, bytes_of(id), deadline);
    if (result == Exchange::kDone) {
      result = read_all(socket, writable_bytes_of(id), deadline);
    }
    if (result == Exchange::kClosed) {
      throw Error(WPL_ERR_PEER_LOST, "the process that made the comm id has ended");
    }
    if (result == Exchange::kTimedOut) {
      throw Error(WPL_ERR_TIMEOUT, "rank 0 did not appear within {}", deadline.describe());
    }
    return {id.text, ::strnlen(id.text, sizeof id.text)};
  }

  [[nodiscard]] Fd connect_to_relay(const Deadline& deadline) const try {
    return meeting_point_of_relay(relay_)->connect(rank, size, deadline);
  } catch (const Error& error) {
    throw Error(error, "{}; an id serves for one comm, and its maker must outlive the start-up",
                error.what());
  }

  const CommId relay_;
  const Settings& settings_;
  std::unique_ptr<Bootstrap> star_;
};

}  // namespace

CommId start_relay(const Settings& settings) {
  auto [id, listener] = listen_for_ranks(settings);
  const auto relay = std::make_shared<Relay>(std::move(listener), id.password);
  start_thread("warpline-relay", [relay] { relay->run(); }).detach();
  return id;
}

std::unique_ptr<Bootstrap> bootstrap_from_relay(const CommId& relay, int rank, int size,
                                                const Settings& settings) {
  return std::make_unique<RelayedBootstrap>(relay, rank, size, settings);
}

}  // namespace wpl
