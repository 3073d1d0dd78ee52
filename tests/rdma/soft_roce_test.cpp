// The kernel's Soft-RoCE, between the two devices of the emulated machine.
#include <sys/resource.h>
#include <sys/stat.h>

#include "harness/system.hpp"
#include "rdma/cable.hpp"
#include "rdma/steps.hpp"

namespace suite {
namespace {

using warpline::Region;

/// Linux 7.3 fails every queue pair of a device that is taken down, the kernel's own too. So the
/// device is made anew.
constexpr const char* kRaiseLink =
    "ip link set veth1 up && rdma link delete rxe1 && rdma link add rxe1 type rxe netdev veth1 && "
    "until [ $(rdma link | grep -c 'state ACTIVE') = 2 ]; do sleep 0.1; done";

TEST(SoftRoce, EveryPathCrossesTheCableWithEitherKindOfAddress) {
  for (const std::string settings : {"rendezvous = get", "rendezvous = put; gid_index = 0"}) {
    on_soft_roce({.settings = settings}, [&](Rank& self) {
      expect_usable(self);
      Payload payload(kLong);
      pass(self, payload, settings.ends_with("get") ? "verbs/get" : "verbs/put");
      pass(self, payload, "verbs/stream", Protocol::kBuffered);
    });
  }
}

TEST(SoftRoce, IsNotChosenOverTcpUnlessItIsNamed) {
  on_soft_roce({}, [](Rank& self) {
    Payload payload(kMiddling);
    self.reconnect("transport = tcp, verbs; nic = auto");
    pass(self, payload, "tcp/stream");
    self.reconnect("transport = tcp, verbs; nic = rxe*");
    pass(self, payload, "verbs/stream");
  });
}

// The test accelerator's addresses fault if the CPU copies from them, as an inline send would.
TEST(SoftRoce, SmallGpuMessagesAreNeverInlined) {
  on_soft_roce({.gpu = Gpu::kDouble}, [](Rank& self) {
    for (std::size_t bytes = 1; bytes <= 512; ++bytes) {
      Payload payload(bytes, Kind::kDouble, bytes % 7);
      pass(self, payload, "verbs/staged", bytes % 2 == 0 ? Protocol::kAuto : Protocol::kDirect);
    }
    const Payload payload(kKiB, Kind::kDouble);
    expect_in(region_of(self, payload).reason(), "dma-buf");
  });
}

TEST(SoftRoce, AnAddressThatIsMappedAgainSendsItsNewContents) {
  for (const bool on_demand : {false, true}) {
    on_soft_roce({}, [&](Rank& self) {
      const Pages pages = Pages::reserve(kLong);
      const std::span<std::byte> bytes(pages.data(), kLong);
      std::optional<Region> region;
      try {
        region =
            on_demand ? std::optional(region_of(self, bytes, {.on_demand = true})) : std::nullopt;
      } catch (const warpline::Error& error) {
        expect_status(error.status(), WPL_ERR_UNSUPPORTED, {"no on-demand paging"});
        GTEST_SKIP() << error.what();
      }
      // Short enough that only a region makes it a get.
      const std::span<std::byte> message = on_demand ? bytes.first(kMiddling) : bytes;
      for (std::uint64_t round = 0; round < 3; ++round) {
        ASSERT_EQ(mmap(pages.data(), kLong, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
                  pages.data());
        if (region && round == 1) {
          region->prefetch(message);
        }
        if (self.rank() == 0) {
          write_pattern(message, round);
          self.comm().send(message, 1);
        } else {
          EXPECT_STREQ(self.comm().recv(message, 0).path, "verbs/get");
          EXPECT_EQ(match_pattern(message, round), message.size());
        }
      }
      expect_refusal([&] { std::ignore = Region::whole_address_space(self.context()); },
                     WPL_ERR_UNSUPPORTED, {"no implicit on-demand paging"});
    });
  }
}

void limit_locked_memory(rlim_t bytes) {
  constexpr uid_t kNobody = 65534;  // Root is exempt.
  const rlimit limit{bytes, bytes};
  checked(setrlimit(RLIMIT_MEMLOCK, &limit), "setrlimit");
  checked(chmod("/dev/infiniband/uverbs0", 0666), "chmod");
  checked(setuid(kNobody), "setuid");
}

TEST(SoftRoce, ALowLockedMemoryLimitIsWorkedAroundOrNamed) {
  const std::string log = on_soft_roce({.may_print = true}, [](Rank& self) {
    self.close();
    limit_locked_memory(kMiB);
    self.reconnect("log = warn");
    Payload payload(64 * kMiB);
    expect_refusal([&] { std::ignore = region_of(self, payload); }, WPL_ERR_RESOURCE,
                   {"64 MiB", "locked-memory limit is 1 MiB", "ulimit -l"});
    pass(self, payload, "verbs/stream");
    expect_usable(self);
  });
  if (!IsSkipped()) {
    expect_in(log, "locked-memory limit");
  }
  on_soft_roce({}, [](Rank& self) {
    self.close();
    limit_locked_memory(self.rank() == 0 ? 64 * kMiB : 64 * kKiB);
    expect_refusal([&] { self.reconnect(""); }, WPL_ERR_RESOURCE,
                   {"locked-memory limit is 64 KiB"});
  });
}

TEST(SoftRoce, LostPacketsLoseNoMessages) {
  const Cable cable("tc qdisc del dev veth0 root && tc qdisc del dev veth1 root");
  Cable::change("for i in 0 1; do tc qdisc add dev veth$i root netem loss 2% || exit; done");
  for (const char* way : {"get", "put"}) {
    on_soft_roce({.settings = fmt::format("rendezvous = {}; network_timeout = 1s", way)},
                 [](Rank& self) {
                   for (std::uint64_t number = 0; number < 60; ++number) {
                     const std::size_t bytes = std::size_t{3} << (number % 17);
                     if (self.rank() == static_cast<int>(number % 2)) {
                       self.comm().send(Payload::of(number, bytes), self.peer());
                     } else {
                       expect_arrival(self, self.peer(), 0, number, bytes);
                     }
                   }
                 });
  }
  Cable::change("tc -s qdisc show dev veth0 | grep -q 'dropped [1-9]'");
}

TEST(SoftRoce, ALinkThatGoesDownFailsOnlyThePeersBehindIt) {
  const Cable cable(kRaiseLink);
  on_soft_roce({.ranks = 3, .settings = "network_timeout = 1s"}, [](Rank& self) {
    if (self.rank() != 2) {
      expect_usable(self);
    }
    self.sync();
    if (self.rank() == 0) {
      // The port stays up, as when the fault is beyond the switch.
      Cable::change("tc qdisc add dev veth0 root netem loss 100%");
      expect_status(send(self, Payload(kLong), 1, 0), WPL_ERR_PEER_LOST,
                    {"rank 1", "does not answer rxe0"});
      Cable::change("tc qdisc del dev veth0 root");
    } else if (self.rank() == 1) {
      Payload in(kLong);
      expect_status(recv(self, in, 0, 0), WPL_ERR_PEER_LOST, {"rank 0 gave up"});
    }
    self.sync();
    if (self.rank() != 1) {
      expect_usable(self.comm(), 2 - self.rank());
    }
    if (self.rank() != 0) {
      expect_usable(self.comm(), 3 - self.rank());
    }
    self.sync();
    if (self.rank() == 1) {
      Cable::change("ip link set veth1 down");
      expect_status(send(self, Payload(kLong), 2, 0), WPL_ERR_PEER_LOST, {"port rxe1:1 is down"});
    }
  });
}

TEST(SoftRoce, PortsThatCannotReachEachOtherTakeTcp) {
  const Cable cable("tc qdisc del dev veth0 root");
  const std::string log = on_soft_roce({.may_print = true}, [](Rank& self) {
    if (self.rank() == 0) {
      Cable::change("tc qdisc add dev veth0 root netem loss 100%");
    }
    self.reconnect(fmt::format(
        "transport = tcp, verbs; nic = rxe{}; network_timeout = 1s; log = warn", self.rank()));
    Payload payload(kMiddling);
    pass(self, payload, "tcp/stream");
  });
  if (!IsSkipped()) {
    expect_in(log, "rxe0:1 at ::ffff:192.0.2.1 does not reach rank 1's port rxe1:1");
  }
}

TEST(SoftRoce, AShortBreakIsOutlived) {
  const Cable cable("tc qdisc del dev veth0 root 2>/dev/null; true");
  on_soft_roce({.settings = "network_timeout = 20s"}, [](Rank& self) {
    expect_usable(self);
    self.sync();
    if (self.rank() == 0) {
      Cable::change("tc qdisc add dev veth0 root netem loss 100%");
      const Payload out = Payload::of(1, kLong);
      Request request = self.comm().isend(out, 1);
      Cable::change("tc -s qdisc show dev veth0 | grep -q 'dropped [1-9]'");
      Cable::change("tc qdisc del dev veth0 root");
      request.wait();
    } else {
      expect_arrival(self, 0, 0, 1, kLong);
    }
  });
}

}  // namespace
}  // namespace suite
