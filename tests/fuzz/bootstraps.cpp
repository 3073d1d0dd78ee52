// What ranks tell each other at start-up, once they have proved the secret.
#include <sys/socket.h>

#include <numeric>
#include <thread>

#include "core/wireup/network_info.hpp"
#include "core/wireup/path_choice.hpp"
#include "core/wireup/peer_info.hpp"
#include "core/wireup/trial_plan.hpp"
#include "fuzz/targets.hpp"
#include "sys/identity.hpp"
#include "sys/socket.hpp"

namespace suite::fuzz {
namespace {

using Part = std::uint64_t;

std::string socket_name(const wpl::CommId& id) { return "warpline-" + id.name.hex(); }

/// Two in a row, as for a comm that needs a network.
bool try_two_allgathers(const wpl::CommId& id, int rank, int size, wpl::Duration patience) {
  const Part mine = 0x1234;
  std::vector<Part> all(size);
  return is_accepted([&] {
    const std::unique_ptr<wpl::Bootstrap> bootstrap = wpl::bootstrap_from_id(id, rank, size);
    const wpl::Deadline deadline(patience);
    bootstrap->allgather(wpl::bytes_of(mine), std::as_writable_bytes(std::span(all)), deadline);
    bootstrap->allgather(wpl::bytes_of(mine), std::as_writable_bytes(std::span(all)), deadline);
  });
}

/// Each visitor is a greeting, whether it then hangs up, and what it sends.
void play_visitors(const std::stop_token& stop, const wpl::CommId& id, Input input) {
  const wpl::Deadline long_enough(kPatienceForSeeds);
  std::vector<wpl::Fd> sockets;
  while (!input.empty() && sockets.size() < 8 && !stop.stop_requested()) {
    wpl::Fd socket = wpl::try_connect_local(socket_name(id), long_enough);
    if (!socket) {
      std::this_thread::sleep_for(wpl::Duration(50));
      continue;
    }
    const auto greeting = input.take<wpl::Greeting>();
    const bool hangs_up = input.flip();
    const std::string said = pack(greeting, wpl::prove(wpl::Prover::kConnector, id.password,
                                                       greeting, wpl::kLocalChallenge))
                                 .append(input.take_bytes(input.choose(64)));
    static_cast<void>(wpl::write_all(socket, as_bytes(said), long_enough));
    if (hangs_up) {
      shutdown(socket.get(), SHUT_WR);
    }
    sockets.push_back(std::move(socket));
  }
  while (!stop.stop_requested()) {
    std::this_thread::sleep_for(wpl::Duration(50));
  }
}

bool be_rank_0(Input input, wpl::Duration patience) {
  const wpl::CommId id = wpl::CommId::create();
  const int size = 2 + static_cast<int>(input.choose(20));
  const std::jthread visitors(play_visitors, id, input);
  return try_two_allgathers(id, 0, size, patience);
}

Seeds rank_0_seeds() {
  const std::string parts = choices(0, 2 * sizeof(Part)) + pack(Part{1}, Part{2});
  return {choices(0) + pack(wpl::Greeting{.rank = 1, .size = 2}) + parts};
}

/// The input is all that rank 0 says after its welcome.
bool be_visitor(Input input, wpl::Duration /*patience*/) {
  const wpl::CommId id = wpl::CommId::create();
  wpl::Acceptor acceptor(wpl::try_listen_local(socket_name(id)), id.password, 1);
  std::optional<wpl::Acceptor::Admitted> guest;
  const std::jthread rank_0([&] {
    const wpl::Deadline long_enough(kPatienceForSeeds);
    guest = acceptor.admit(long_enough);
    require(guest && acceptor.try_welcome(guest->socket), "a visitor with the secret is welcomed");
    static_cast<void>(wpl::write_all(guest->socket, as_bytes(input.take_bytes(2048)), long_enough));
    shutdown(guest->socket.get(), SHUT_WR);
  });
  return try_two_allgathers(id, 1, 2, kPatienceForSeeds);
}

Seeds visitor_seeds() {
  const std::string round = std::string(512, '\0') + pack(Part{1}, Part{0x1234});
  return {round + round};
}

/// Gives every rank a peer info like ours, and has the input edit them.
class EditedAllgather final : public wpl::Bootstrap {
 public:
  EditedAllgather(int own_rank, int ranks, Input& input)
      : Bootstrap(own_rank, ranks), input_(input) {}

  void allgather(std::span<const std::byte> mine, std::span<std::byte> all,
                 const wpl::Deadline& /*deadline*/) override {
    for (std::int32_t other = 0; other < size; ++other) {
      const std::span<std::byte> info = all.subspan(other * mine.size(), mine.size());
      std::copy(mine.begin(), mine.end(), info.begin());
      if (mine.size() == sizeof(wpl::PeerInfo)) {
        std::memcpy(&info[offsetof(wpl::PeerInfo, rank)], &other, sizeof other);
      }
    }
    for (unsigned edits = input_.choose(4); edits != 0; --edits) {
      const std::span<std::byte> info = all.subspan(input_.choose(size) * mine.size(), mine.size());
      edit(info, input_, 1);
    }
  }

 private:
  Input& input_;
};

void check_infos(const wpl::PeerInfos& infos, const wpl::Settings& settings, int rank) {
  const std::vector<int> machines = infos.machines();
  for (const wpl::PeerInfo& info : infos.all()) {
    require(infos.is_local(info) == (machines.at(info.rank) == machines.at(rank)),
            "the local ranks are those of our machine");
    require(info.unexpected_limit_bytes > 2 * std::uint64_t{wpl::kFrameBytes},
            "a rank gives credit for its longest offer, or sends to it would wait for ever");
  }
  const wpl::PeerInfo& own = infos.all().at(rank);
  require(own.process == wpl::process_identity() && own.transports == settings.transports &&
              own.unexpected_limit_bytes == settings.unexpected_limit_bytes,
          "our own card is the one that we wrote");
  require(infos.is_on_one_host() || infos.needs_network(), "another host needs a network");
  static_cast<void>(infos.is_crowded());
  static_cast<void>(infos.first_strict());
}

/// Nothing is dialled: the addresses are only put in order and written out.
void check_network_infos(wpl::Bootstrap& bootstrap) {
  const wpl::Endpoint own = wpl::Endpoint::from_text("192.0.2.1:7").value();
  const wpl::PortInfo port{{"mlx5_0:1 at fe80::1"}, 1, 0};
  const wpl::NetworkInfos infos(bootstrap, {{}, {}, own.port, 1, 0, {own}}, {"RoCE", {&port, 1}},
                                true, std::nullopt, wpl::Deadline({}));
  std::vector<int> machines(static_cast<std::size_t>(bootstrap.size));
  std::iota(machines.begin(), machines.end(), 0);
  wpl::PortMap map(infos.ports(), machines, false);
  wpl::plan_trials(map, [&](std::span<const wpl::PortTrial> trials) {
    for (const wpl::PortTrial& trial : trials) {
      map.note_success(trial);
    }
  });
  for (int peer = 0; peer < bootstrap.size; ++peer) {
    const wpl::PortPairs paths = wpl::choose_paths(map, bootstrap.rank, peer);
    require(
        paths.size() <= wpl::kMostPaths && paths.empty() != map.are_joined(bootstrap.rank, peer),
        "ranks have paths just if they are joined");
    const std::optional<wpl::Error> obstacle = infos.why_apart(bootstrap.rank, peer);
    if (!obstacle) {
      continue;
    }
    require_clear(obstacle->status(), obstacle->what());
  }
  const wpl::Endpoint on_subnet{own.address, 0, 120};
  for (const wpl::NetworkAddress& address : infos.addresses()) {
    for (const wpl::Endpoint& to : wpl::order_for_connecting(address.endpoints, {&on_subnet, 1})) {
      require(!to.is_loopback() && !to.text().empty(), "a peer cannot send us to our own loopback");
    }
  }
}

bool swap_infos(Input input, wpl::Duration patience) {
  const int size = 1 + static_cast<int>(input.choose(5));
  const auto rank = static_cast<int>(input.choose(size));
  const wpl::Settings settings =
      wpl::read_settings(nullptr, input.one_of(std::array{"", "transport=shm", "transport=tcp"}));
  EditedAllgather bootstrap(rank, size, input);
  return is_accepted([&] {
    check_infos(wpl::PeerInfos(bootstrap, settings, {}, {}, wpl::Deadline(patience)), settings,
                rank);
    check_network_infos(bootstrap);
  });
}

Seeds info_seeds() {
  const std::string other_host = choices(1, 1) + Edit::adding(offsetof(wpl::PeerInfo, host), 1);
  return {choices(1, 0, 1), choices(2, 1, 2), choices(3, 0, 0) + other_host, choices(1, 1, 0, 0)};
}

}  // namespace

const Target kRank0{"rank_0", be_rank_0, rank_0_seeds, 150};
const Target kVisitor{"visitor", be_visitor, visitor_seeds, 500};
const Target kInfos{"peer_info", swap_infos, info_seeds, 1000};

}  // namespace suite::fuzz
