// Making and closing comms.
#include <gtest/gtest.h>

#include <atomic>
#include <cstdlib>
#include <thread>

#include "harness/checks.hpp"
#include "harness/job.hpp"
#include "harness/system.hpp"

namespace suite {
namespace {

using warpline::Comm;

void expect_ring(Rank& self, Comm& comm, Where where = {}) {
  ASSERT_EQ(comm.rank(), self.rank());
  ASSERT_EQ(comm.size(), self.size());
  const int left = (self.rank() + self.size() - 1) % self.size();
  comm.send(Payload::of(self.rank(), 100), (self.rank() + 1) % self.size());
  Payload in(100);
  expect_message(comm.recv(in, kAnySource), left, 0, 100, where);
  in.expect(left, where);
  comm.barrier();
}

/// How wpl_comm_create ends. A comm that it makes is closed at once.
wpl_status try_to_join(const std::string& id, int rank, int size,
                       std::chrono::microseconds timeout) {
  try {
    std::ignore = Comm::from_id(id, rank, size, {.timeout = timeout});
    return WPL_OK;
  } catch (const warpline::Error& error) {
    return error.status();
  }
}

// ---- Making ----

TEST(Comms, ComeFromAnIdInAnyOrderOfArrival) {
  for (const Layout layout : {Layout::kProcesses, Layout::kThreads}) {
    run({.ranks = 3, .layout = layout, .connected = false}, [](Rank& self) {
      for (int last = 0; last < self.size(); ++last) {
        const std::string id = self.agree_on_id();
        EXPECT_TRUE(std::all_of(id.begin(), id.end(), isprint)) << id;
        EXPECT_NE(id, self.agree_on_id());
        std::this_thread::sleep_for(self.rank() == last ? 20ms : 0ms);
        Comm comm = Comm::from_id(id, self.rank(), self.size());
        expect_ring(self, comm);
      }
    });
  }
}

TEST(Comms, ComeFromTheCallersAllgather) {
  for (const Layout layout : {Layout::kProcesses, Layout::kThreads}) {
    run({.ranks = 4, .layout = layout, .connected = false}, [](Rank& self) {
      const std::thread::id caller = std::this_thread::get_id();
      const auto allgather = [&](std::span<const std::byte> mine, std::span<std::byte> all) {
        EXPECT_TRUE(std::this_thread::get_id() == caller);
        self.gather(mine.data(), all.data(), mine.size());
      };
      Comm comm = Comm::from_allgather(allgather, self.rank(), self.size());
      expect_ring(self, comm);
    });
  }
}

TEST(Comms, ComeFromTheLaunchersEnvironmentAgainAndAgain) {
  run({.ranks = 3, .connected = false}, [](Rank& self) {
    self.export_launcher_environment();
    Comm first = Comm::world();
    for (int i = 0; i < 5; ++i) {
      const warpline::Context context;
      Comm next = Comm::world({.context = i % 2 == 0 ? &context : nullptr});
      expect_ring(self, next);
    }
    expect_ring(self, first);
  });
}

TEST(Comms, HaveOneRankWithoutALauncher) {
  run({.ranks = 1, .connected = false}, [](Rank& self) {
    Comm comm = Comm::world();
    expect_ring(self, comm);
  });
}

TEST(Comms, AreRefusedUnderTorchrunExceptToAChildOfARank) {
  run({.ranks = 1, .connected = false}, [](Rank&) {
    setenv("WORLD_SIZE", "4", 1);
    EXPECT_EQ(Comm::world().size(), 1);
    setenv("TORCHELASTIC_RUN_ID", "none", 1);
    expect_refusal([] { std::ignore = Comm::world(); }, WPL_ERR_UNSUPPORTED,
                   {"WORLD_SIZE is 4", "torchrun"});
    setenv("WARPLINE_JOINED", "1", 1);
    EXPECT_EQ(Comm::world().size(), 1);
  });
}

TEST(Comms, CanBeClosedBeforeTheirDestructors) {
  run({}, [](Rank& self) {
    warpline::Comm part = self.comm().split(0).value();
    if (self.rank() == 0) {
      part.close();
      EXPECT_EQ(part.handle(), nullptr);
    } else {
      expect_status(wpl_probe(part.handle(), 0, 0, WPL_DEFAULT_TIMEOUT, nullptr), WPL_ERR_PEER_LOST,
                    {"rank 0 closed"});
    }
    self.sync();
  });
}

TEST(Comms, OutliveTheHandleOfTheirContext) {
  run({.gpu = Gpu::kDouble, .connected = false}, [](Rank& self) {
    const std::string id = self.agree_on_id();
    std::optional<warpline::Context> context(std::in_place);
    Comm comm = Comm::from_id(id, self.rank(), 2, {.context = &*context});
    context.reset();
    expect_ring(self, comm);
  });
}

TEST(Comms, ThatFailToFormNameTheMissingRank) {
  for (const int missing : {0, 2}) {
    SCOPED_TRACE(missing);
    run({.ranks = 4, .connected = false}, [missing](Rank& self) {
      const std::string id = self.agree_on_id();
      if (self.rank() != missing) {
        expect_status(try_to_join(id, self.rank(), 4, 300ms), WPL_ERR_TIMEOUT,
                      {"rank", std::to_string(missing)});
      }
    });
  }
}

TEST(Comms, WaitNoLongerThanTheStartTimeoutSetting) {
  run({.ranks = 1, .settings = "start_timeout = 30ms"}, [](Rank& self) {
    const std::string id = self.agree_on_id();
    wpl_comm_options options{};
    options.struct_bytes = sizeof options;
    options.size = 2;
    options.id = id.c_str();
    wpl_comm* comm = nullptr;
    expect_status(wpl_comm_create(self.context()->handle(), &options, &comm), WPL_ERR_TIMEOUT,
                  {"1"});
    EXPECT_EQ(comm, nullptr);
  });
}

TEST(Comms, GiveNothingToAWrongSecretAndAreNotDisturbedByIt) {
  run({.ranks = 3, .connected = false}, [](Rank& self) {
    std::string id = self.agree_on_id();
    if (self.rank() == 2) {
      id.back() = id.back() == '0' ? '1' : '0';
      EXPECT_LT(try_to_join(id, 1, 2, 100ms), 0);
      self.signal(1);
      return;
    }
    if (self.rank() == 1) {
      self.await_signal(2);
    }
    Comm comm = Comm::from_id(id, self.rank(), 2);
    expect_usable(comm, self.peer());
    comm.barrier();
  });
}

TEST(Comms, AreRefusedToRanksThatDisagreeOnTheSize) {
  run({.connected = false}, [](Rank& self) {
    const std::string id = self.agree_on_id();
    expect_invalid(try_to_join(id, self.rank(), 2 + self.rank(), 5s), {"size", "2", "3"});
  });
}

TEST(Comms, AreRefusedWhenARankComesTwice) {
  run({.ranks = 3, .connected = false}, [](Rank& self) {
    const std::string id = self.agree_on_id();
    expect_invalid(try_to_join(id, std::min(self.rank(), 1), 3, 5s), {"rank 1"});
  });
}

TEST(Comms, AreNotMadeByTwoRanksThatBothClaimToBeTheFirst) {
  run({.connected = false}, [](Rank& self) {
    const wpl_status mine = try_to_join(self.agree_on_id(), 0, 2, 300ms);
    EXPECT_LT(mine, 0);
    if (mine != WPL_ERR_TIMEOUT) {
      expect_invalid(mine, {"rank 0"});
    }
    expect_invalid(std::max(self.value_of(0, mine), self.value_of(1, mine)), {});
  });
}

TEST(Comms, PassOnTheFailureOfTheCallersAllgather) {
  run({.connected = false}, [](Rank& self) {
    const auto broken = [](auto /*mine*/, auto /*all*/) { throw std::out_of_range("broken"); };
    EXPECT_THROW(Comm::from_allgather(broken, self.rank(), 2), std::out_of_range);
    EXPECT_NE(std::string(wpl_last_error()).find("allgather"), std::string::npos)
        << wpl_last_error();
    self.connect();
    expect_usable(self);
  });
}

TEST(Comms, NameABadLauncherVariable) {
  run({.ranks = 1, .connected = false}, [](Rank& self) {
    for (const auto& [variable, value] :
         {std::pair("WARPLINE_RANK", "first"), std::pair("WARPLINE_RANK", "7"),
          std::pair("WARPLINE_SIZE", "-3"), std::pair("WARPLINE_SIZE", "99999999999"),
          std::pair("WARPLINE_JOB", "nonsense")}) {
      const Step step(self, fmt::format("{}={}", variable, value));
      self.export_launcher_environment();
      setenv(variable, value, 1);
      wpl_comm* comm = nullptr;
      expect_invalid(wpl_comm_create(nullptr, nullptr, &comm), {variable});
    }
    unsetenv("WARPLINE_JOB");
    setenv("WARPLINE_SIZE", "2", 1);
    wpl_comm* comm = nullptr;
    expect_invalid(wpl_comm_create(nullptr, nullptr, &comm), {"WARPLINE_JOB"});
  });
}

}  // namespace
}  // namespace suite
