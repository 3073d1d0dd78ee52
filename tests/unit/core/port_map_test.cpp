// How ports are sorted into networks, and which paths follow, on fabrics that exist only as a rule.
#include <gtest/gtest.h>

#include <functional>
#include <random>

#include "core/wireup/path_choice.hpp"
#include "core/wireup/trial_plan.hpp"

namespace wpl {
namespace {

/// Machines with the same number of ranks and of ports. Each rank has `near` nearest ports.
struct Cluster {
  int machines;
  int ranks;
  std::size_t ports;
  std::size_t near = 1;
};

/// Gives a port's true network from its machine and its index.
using Wiring = std::function<int(int machine, std::size_t port)>;

class Survey {
 public:
  Survey(const Cluster& cluster, Wiring wiring) : cluster_(cluster), wiring_(std::move(wiring)) {
    std::vector<RankPorts> ranks;
    std::vector<int> machines;
    infos_.resize(static_cast<std::size_t>(cluster.machines) * cluster.ranks);
    for (int rank = 0; std::vector<PortInfo> & ports : infos_) {
      ports.resize(cluster.ports);
      for (std::size_t port = 0; port < cluster.ports; ++port) {
        fmt::format_to(ports[port].address.data(), "nic{} at {}", port, rank / cluster.ranks);
      }
      for (std::uint8_t next = 0; next < cluster.near; ++next) {
        ports[(rank % cluster.ranks * cluster.near + next) % cluster.ports].preference = next + 1;
      }
      ranks.push_back({"RoCE", ports});
      machines.push_back(rank++ / cluster.ranks);
    }
    map.emplace(ranks, machines, false);
    plan_trials(*map, [&](std::span<const PortTrial> round) { run(round); });
  }

  [[nodiscard]] int network_of(RankPort at) const {
    return wiring_(at.rank / cluster_.ranks, at.port);
  }

  /// Checks that both ends choose the same paths, that those work, and that no pair is missed.
  void expect_right_paths() const {
    for (int rank = 0; rank < map->size(); ++rank) {
      for (int peer = 0; peer < map->size(); ++peer) {
        if (map->machine_of(rank) != map->machine_of(peer)) {
          expect_right_paths(rank, peer);
        }
      }
    }
  }

  std::optional<PortMap> map;
  int rounds = 0;
  int slow_rounds = 0;  ///< A round in which a trial fails takes all the probe's patience.
  std::size_t trials = 0;

 private:
  void run(std::span<const PortTrial> round) {
    bool has_failure = false;
    for (const PortTrial& trial : round) {
      EXPECT_NE(map->machine_of(trial.first.rank), map->machine_of(trial.second.rank));
      if (network_of(trial.first) == network_of(trial.second)) {
        map->note_success(trial);
      } else {
        map->note_failure(trial, "no answer came");
        has_failure = true;
      }
    }
    ++rounds;
    slow_rounds += has_failure ? 1 : 0;
    trials += round.size();
  }

  void expect_right_paths(int rank, int peer) const {
    bool can_be_joined = false;
    for (std::size_t pair = 0; pair < cluster_.ports * cluster_.ports; ++pair) {
      can_be_joined |=
          network_of({rank, pair / cluster_.ports}) == network_of({peer, pair % cluster_.ports});
    }
    const PortPairs ours = choose_paths(*map, rank, peer);
    const PortPairs theirs = choose_paths(*map, peer, rank);
    ASSERT_EQ(!ours.empty(), can_be_joined) << rank << " " << peer;
    ASSERT_EQ(ours.size(), theirs.size());
    for (std::size_t path = 0; path < ours.size(); ++path) {
      EXPECT_EQ(ours[path], (PortPair{theirs[path].remote, theirs[path].local}));
      EXPECT_EQ(network_of({rank, ours[path].local}), network_of({peer, ours[path].remote}));
    }
  }

  const Cluster cluster_;
  const Wiring wiring_;
  std::vector<std::vector<PortInfo>> infos_;
};

int by_rail(int /*machine*/, std::size_t port) { return static_cast<int>(port); }

TEST(UnitPortMap, AFullFabricUsesOnlyTheNearestPortsAndNeverWaitsForAStorageNetwork) {
  const Survey survey({.machines = 4, .ranks = 8, .ports = 10},
                      [](int, std::size_t port) { return port < 8 ? 0 : 1; });
  survey.expect_right_paths();
  EXPECT_EQ(survey.slow_rounds, 0);
  EXPECT_EQ(choose_paths(*survey.map, 2, 8 + 5), (PortPairs{{2, 5}}));
}

TEST(UnitPortMap, OnRailsEachRankLendsItsPeerAPortOfThePeersRail) {
  const Survey survey({.machines = 4, .ranks = 8, .ports = 8}, by_rail);
  survey.expect_right_paths();
  EXPECT_EQ(survey.slow_rounds, 1);
  EXPECT_EQ(choose_paths(*survey.map, 2, 8 + 2), (PortPairs{{2, 2}}));
  EXPECT_EQ(choose_paths(*survey.map, 2, 8 + 5), (PortPairs{{2, 2}, {5, 5}}));
  EXPECT_TRUE(are_first_ports_joined(*survey.map, 2, 8 + 2));
  EXPECT_FALSE(are_first_ports_joined(*survey.map, 2, 8 + 5));
}

TEST(UnitPortMap, TwoPlanesAreBothUsed) {
  const Survey survey({.machines = 3, .ranks = 4, .ports = 8, .near = 2},
                      [](int, std::size_t port) { return static_cast<int>(port % 2); });
  survey.expect_right_paths();
  EXPECT_EQ(choose_paths(*survey.map, 0, 4 + 3), (PortPairs{{0, 6}, {1, 7}}));
}

TEST(UnitPortMap, AMachineThatIsCutOffPartsOnlyItsOwnPairs) {
  const Survey survey({.machines = 5, .ranks = 2, .ports = 2},
                      [](int machine, std::size_t) { return machine == 2 ? 1 : 0; });
  survey.expect_right_paths();
  EXPECT_TRUE(survey.map->joins_any());
  const auto [first, second] = survey.map->find_unjoined().value();
  EXPECT_NE(first / 2 == 2, second / 2 == 2);
  EXPECT_NE(std::string(survey.map->explain(first, second).what()).find("no answer came"),
            std::string::npos);
}

TEST(UnitPortMap, ALargeClusterTakesAboutOneTrialForEachPort) {
  const Survey survey({.machines = 512, .ranks = 8, .ports = 8}, by_rail);
  EXPECT_EQ(survey.rounds, 2);
  EXPECT_EQ(survey.trials, 511 * 8 + 8 * 7 / 2);
  EXPECT_FALSE(survey.map->find_unjoined());
}

TEST(UnitPortMap, PathsAreRightHoweverThePortsAreWired) {
  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp): the cases must repeat.
  for (int round = 0; round < 500; ++round) {
    const Cluster cluster{static_cast<int>(2 + random() % 3), static_cast<int>(1 + random() % 3),
                          2 + random() % 3, 1 + random() % 2};
    std::vector<int> networks(cluster.machines * cluster.ports);
    std::ranges::generate(networks, [&] { return static_cast<int>(random() % 3); });
    SCOPED_TRACE(round);
    Survey(cluster, [&](int machine, std::size_t port) {
      return networks[machine * cluster.ports + port];
    }).expect_right_paths();
  }
}

}  // namespace
}  // namespace wpl
