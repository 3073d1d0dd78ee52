// Starting a job across hosts: by WARPLINE_ROOT, by a network id and under mpirun.
#include <gtest/gtest.h>
#include <sys/socket.h>

#include <filesystem>
#include <thread>

#include "harness/checks.hpp"
#include "harness/hosts.hpp"
#include "sys/handshake.hpp"

namespace suite {
namespace {

constexpr std::uint16_t kRootPort = 7000;

/// Plays a dialler's part up to its proof, on a connection to rank 0.
void greet_and_prove(const Descriptor& connection, const wpl::Greeting& greeting,
                     const char* phrase) {
  checked(::send(connection.get(), &greeting, sizeof greeting, MSG_NOSIGNAL), "send");
  wpl::Secret challenge;
  ASSERT_EQ(::recv(connection.get(), &challenge, sizeof challenge, MSG_WAITALL), sizeof challenge);
  const wpl::Secret proof =
      prove(wpl::Prover::kDialler, wpl::Secret::from_phrase(phrase), greeting, challenge);
  checked(::send(connection.get(), &proof, sizeof proof, MSG_NOSIGNAL), "send");
}

/// Runs `body` with the environment of a job that has no launcher.
void run_from_root(const std::vector<int>& placement, const Body& body) {
  run_on_cabled_hosts(placement, {.connected = false}, [&](Rank& self) {
    self.export_root_environment(fmt::format("{}:{}", kHost0, kRootPort));
    self.sync();
    body(self);
  });
}

wpl_status try_world(const char* start_timeout = "10s") {
  setenv("WARPLINE_START_TIMEOUT", start_timeout, 1);
  const warpline::Context context("");
  wpl_comm* comm = nullptr;
  const wpl_status status = wpl_comm_create(context.handle(), nullptr, &comm);
  wpl_comm_destroy(comm);
  return status;
}

void expect_gather_of_ranks(warpline::Comm& comm) {
  Payload mine(8);
  mine.fill(1, comm.rank() * 8);
  Payload all(comm.size() * 8);
  comm.run(warpline::allgather(mine, all));
  all.expect(1);
}

TEST(NetworkRoot, MakesCommsInARowWhicheverRankIsLate) {
  run_from_root({0, 1, 0, 1}, [](Rank& self) {
    std::vector<warpline::Comm> comms;
    for (int late = 0; late < 12; ++late) {
      std::this_thread::sleep_for(self.rank() == late ? 100ms : 0ms);
      comms.push_back(warpline::Comm::world());
      EXPECT_EQ(comms.back().rank(), self.rank());
      EXPECT_EQ(comms.back().size(), self.size());
    }
    for (warpline::Comm& comm : comms) {
      expect_gather_of_ranks(comm);
    }
  });
}

TEST(NetworkRoot, AWrongAddressOrPortIsNamed) {
  run_from_root({0, 1, 1}, [](Rank& self) {
    if (self.rank() == 0) {
      expect_status(try_world("400ms"), WPL_ERR_TIMEOUT, {"ranks 1, 2"});
      return;
    }
    const char* wrong = self.rank() == 1 ? "192.0.2.9:7000" : "192.0.2.1:7001";
    setenv("WARPLINE_ROOT", wrong, 1);
    expect_status(try_world("400ms"), WPL_ERR_TIMEOUT, {"rank 0", wrong});
  });
}

TEST(NetworkRoot, AWrongSecretIsNamedOnBothSidesAndNotShown) {
  run_from_root({0, 1}, [](Rank& self) {
    if (self.rank() == 0) {
      expect_status(try_world("1s"), WPL_ERR_TIMEOUT, {"rank 1", "secret"});
    } else {
      setenv("WARPLINE_SECRET", "another phrase", 1);
      expect_status(try_world(), WPL_ERR_PEER_LOST, {"secret"});
    }
    EXPECT_EQ(std::string(wpl_last_error()).find("phrase"), std::string::npos);
  });
}

TEST(NetworkRoot, AWrongVersionIsNamed) {
  run_from_root({0, 1}, [](Rank& self) {
    if (self.rank() == 0) {
      expect_status(try_world(), WPL_ERR_PROTOCOL, {"rank 1", "version 999"});
      self.signal(1);
      return;
    }
    const Descriptor connection = dial(kHost0, kRootPort);
    greet_and_prove(connection, {.version = 999, .rank = 1, .size = 2}, getenv("WARPLINE_SECRET"));
    self.await_signal(0);
  });
}

TEST(NetworkRoot, AWrongSizeIsNamedOnBothSides) {
  run_from_root({0, 1}, [](Rank& self) {
    setenv("WARPLINE_SIZE", self.rank() == 0 ? "2" : "7", 1);
    expect_invalid(try_world(), {"rank 1", "size is 7"});
  });
}

TEST(NetworkRoot, AMissingRankIsNamedOnEveryRank) {
  run_from_root({0, 1}, [](Rank& self) {
    setenv("WARPLINE_SIZE", "3", 1);
    expect_status(try_world(self.rank() == 0 ? "1s" : "10s"), WPL_ERR_TIMEOUT,
                  {"rank 2 did not join"});
  });
}

TEST(NetworkRoot, ABadVariableIsNamed) {
  run_from_root({0}, [](Rank& /*self*/) {
    for (const char* root : {"192.0.2.1", "192.0.2.1:", "192.0.2.1:65536", ":7000", "[::1]"}) {
      setenv("WARPLINE_ROOT", root, 1);
      expect_invalid(try_world(), {"WARPLINE_ROOT", root});
    }
    setenv("WARPLINE_ROOT", " 192.0.2.1 : 7000 ", 1);
    expect_ok(try_world());
    setenv("WARPLINE_SECRET", "1234567", 1);
    expect_invalid(try_world(), {"WARPLINE_SECRET", "8"});
    unsetenv("WARPLINE_SECRET");
    expect_invalid(try_world(), {"WARPLINE_SECRET"});
  });
}

TEST(NetworkId, ServesOnceAndOnlyWithItsMakerAsRank0) {
  run_on_cabled_hosts({0, 1}, {.connected = false}, [](Rank& self) {
    const std::string id = self.agree_on_id();
    const auto try_as = [&](int rank) {
      const wpl_comm_options options{sizeof options, 0, rank, 2, id.c_str(), nullptr, nullptr, 0};
      wpl_comm* comm = nullptr;
      return wpl_comm_create(nullptr, &options, &comm);
    };
    if (self.rank() == 1) {
      expect_invalid(try_as(0), {"rank 0", "made the id"});
    }
    warpline::Comm comm = warpline::Comm::from_id(id, self.rank(), 2);
    expect_usable(comm, self.peer());
    expect_status(try_as(self.rank()), self.rank() == 0 ? WPL_ERR_INVALID : WPL_ERR_PEER_LOST,
                  {"rank 0"});
  });
}

// ---- Strangers ----

/// Visits a port of host 0: closes at once, sends three bytes, sends nonsense, and stays silent.
std::vector<Descriptor> pester(std::uint16_t port) {
  std::ignore = dial(kHost0, port);
  std::vector<Descriptor> visitors;
  for (const std::size_t bytes : {3, 4096, 0}) {
    visitors.push_back(dial(kHost0, port));
    ::send(visitors.back().get(), Payload::of(1, bytes).data(), bytes, MSG_NOSIGNAL);
  }
  return visitors;
}

void expect_told_nothing(const std::vector<Descriptor>& visitors) {
  for (const Descriptor& visitor : visitors) {
    char byte = 0;
    EXPECT_LE(::recv(visitor.get(), &byte, 1, MSG_DONTWAIT), 0);
  }
}

TEST(NetworkStrangers, DisturbNeitherStartUpNorFirstContact) {
  run_from_root({0, 1}, [](Rank& self) {
    const bool stranger = self.rank() == 1;
    const auto at_start = stranger ? pester(kRootPort) : std::vector<Descriptor>();
    warpline::Comm comm = warpline::Comm::world();
    ASSERT_EQ(tcp_listeners().size(), 1U);
    const std::uint16_t port = self.value_of(0, tcp_listeners()[0].port);
    const auto at_contact = stranger ? pester(port) : std::vector<Descriptor>();
    if (stranger) {
      comm.send({}, 0);
      std::this_thread::sleep_for(20ms);  // So that it is rank 0's listener that gets the call.
    }
    self.sync();
    expect_usable(comm, self.peer());
    expect_told_nothing(at_start);
    expect_told_nothing(at_contact);
    self.sync();
  });
}

TEST(NetworkStrangers, CannotEndStartUpByClaimingAnotherVersion) {
  run_from_root({0, 1}, [](Rank& self) {
    if (self.rank() == 1) {
      const Descriptor connection = dial(kHost0, kRootPort);
      greet_and_prove(connection, {.version = 999, .rank = 1, .size = 2}, "another phrase");
      char byte = 0;
      EXPECT_EQ(::recv(connection.get(), &byte, 1, 0), 0);
    }
    expect_ok(try_world());
  });
}

// ---- Launchers ----

TEST(NetworkMpirun, StartsCommsInARow) {
#ifndef SUITE_HAS_PMIX
  GTEST_SKIP() << "the library was built without PMIx";
#endif
  on_hosts([](const Hosts& hosts) {
    if (std::system("mpirun --version 2>/dev/null | grep -q 'Open MPI'") != 0) {
      GTEST_SKIP() << "needs Open MPI's mpirun";
    }
    const auto folder = std::filesystem::read_symlink("/proc/self/exe").parent_path();
    setenv("PROGRAM", (folder / "warpline_comms_in_a_row").c_str(), 1);
    for (const char* link : {"shm", "tcp"}) {
      // In a user namespace everybody is root, and would share root's session folder.
      hosts.shell(0, fmt::format(R"(export TMPDIR=$(mktemp -d); trap 'rm -r "$TMPDIR"' EXIT
          WARPLINE_TRANSPORT={0} mpirun --allow-run-as-root --oversubscribe --timeout 40 -n 3 \
            "$PROGRAM" 3 {0}/inline </dev/null >"$TMPDIR/log" 2>&1 || ! cat "$TMPDIR/log")",
                                 link));
    }
  });
}

}  // namespace
}  // namespace suite
