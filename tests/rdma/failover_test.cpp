// What two ranks with several paths between them do when one goes down, on the test NIC.
#include <thread>

#include "rdma/rails.hpp"
#include "transport/verbs/api.hpp"

namespace suite {
namespace {

/// A device, and whether it is cut off silently or its port reports that it is down.
class Failover : public testing::TestWithParam<std::tuple<std::size_t, bool>> {
 protected:
  static std::size_t device() { return std::get<0>(GetParam()); }
  static bool is_silent() { return std::get<1>(GetParam()); }

  static void break_device() {
    is_silent() ? TestNic::current().cut_off(device())
                : TestNic::current().set_link_up(false, device());
  }

  /// Where the port reports, the timeout is so long that only the report can end a test in time.
  static void on_two_rails(const std::string& settings, const Body& body) {
    on_devices(kTwoRails, two_ports_each(),
               fmt::format("network_timeout = {}; {}", is_silent() ? "1s" : "600s", settings),
               body);
  }
};
INSTANTIATE_TEST_SUITE_P(, Failover, testing::Combine(testing::Values(0, 3), testing::Bool()));

TEST_P(Failover, LosesAndRepeatsNoMessage) {
  on_two_rails("rendezvous = get", [](Rank& self) {
    exchange_in_order(self, 160, [](std::uint64_t number) {
      if (number == 74) {
        break_device();
      }
    });
  });
}

TEST_P(Failover, ATransferInFlightEndsByRdmaOnTheOtherRail) {
  for (const std::string way : {"get", "put"}) {
    on_two_rails("rendezvous = " + way, [&](Rank& self) {
      Payload payload(kLong);
      await_both_rails(self, payload, "verbs/" + way);
      std::jthread breaker;
      if (self.rank() == 0) {
        TestNic::current().hold_transfers(true);
        breaker = std::jthread([] {
          sleep_until([] { return TestNic::current().counts().pending_transfers >= 2; });
          break_device();
          TestNic::current().hold_transfers(false);
        });
      }
      const TestNic::Counts before = counts(self);
      pass(self, payload, "verbs/" + way);
      EXPECT_EQ(bytes_on_rail(counts(self), device() % 2), bytes_on_rail(before, device() % 2));
      pass(self, payload, "verbs/" + way);
    });
  }
}

TEST_P(Failover, ASenderThatLeavesAtOnceStillDelivers) {
  on_devices(kTwoRails, two_ports_each(), "network_timeout = 3s", [](Rank& self) {
    constexpr std::uint64_t kMessages = 40;
    expect_usable(self);
    self.sync();
    if (self.rank() == 0) {
      break_device();
      for (std::uint64_t i = 0; i < kMessages; ++i) {
        self.comm().send(Payload::of(i, 8 + i * 100), 1);
      }
      self.close();
    }
    for (std::uint64_t i = 0; i < kMessages && self.rank() == 1; ++i) {
      expect_arrival(self, 0, 0, i, 8 + i * 100);
    }
  });
}

TEST_P(Failover, APathThatIsBrokenBeforeFirstUseIsPassedOver) {
  on_two_rails("", [](Rank& self) {
    self.sync();
    break_device();
    Payload payload(kLong);
    pass(self, payload, "verbs/get");
    expect_usable(self);
  });
}

TEST(LostPath, APortThatComesBackIsUsedAgainAndCanStandInForTheOther) {
  const std::string log = on_devices(kTwoRails, two_ports_each(), "log = warn", [](Rank& self) {
    Payload payload(kLong);
    for (const std::size_t device : {0, 1, 2, 3, 0}) {
      await_both_rails(self, payload, "verbs/get");
      exchange_in_order(self, 32, [&](std::uint64_t number) {
        if (number == 10) {
          TestNic::current().set_link_up(false, device);
        }
      });
      pass(self, payload, "verbs/get");
      TestNic::current().set_link_up(true, device);
    }
  });
  expect_in(log, "is given up, which leaves 1 of 2: the port test_nic0:1 is down");
}

// One port flaps so fast that a move begins before the last has ended.
TEST(LostPath, AFlappingPortLosesNothing) {
  NicFeatures features{
      .max_srq_wr = 24, .device_count = 6, .devices = {{{0}, {1}, {2}, {0}, {1}, {2}}}};
  on_devices(features, {"test_nic[012]", "test_nic[345]"}, "rendezvous = put; network_timeout = 4s",
             [](Rank& self) {
               std::jthread flapper;
               if (self.rank() == 0) {
                 flapper = std::jthread([](const std::stop_token& stop) {
                   for (std::size_t turn = 0; !stop.stop_requested(); ++turn) {
                     const std::size_t device = turn % 3;
                     TestNic::current().set_link_up(false, device);
                     std::this_thread::sleep_for(turn % 7 * 300us);
                     TestNic::current().set_link_up(true, device);
                     std::this_thread::sleep_for(turn % 5 * 1ms);
                   }
                 });
               }
               exchange_in_order(self, 1600, [](std::uint64_t) {});
               self.sync();
             });
}

// Neither rank has heard of the other's fault when it gives up the path of its own.
TEST(LostPath, FaultsAtOppositeEndsOfTheTwoPathsAreOutlivedIfTheyAreShort) {
  on_devices(kTwoRails, two_ports_each(), "network_timeout = 2s", [](Rank& self) {
    Payload payload(kLong);
    for (int round = 0; round < 20; ++round) {
      await_both_rails(self, payload, "verbs/get");
      const std::size_t device = self.rank() == 0 ? 0 : 3;
      TestNic::current().set_link_up(false, device);
      std::this_thread::sleep_for(3ms);
      TestNic::current().set_link_up(true, device);
      self.sync();
      expect_usable(self);
    }
  });
}

// The timeout is so long that only the ports' reports can end the test in time.
TEST(LostPath, TheLastPathIsGivenUpAsSoonAsAnotherComesBack) {
  // The port that comes back is on the same rank as the one that stays down, and then on the other.
  for (const std::size_t first : {0, 2}) {
    on_devices(kTwoRails, two_ports_each(), "network_timeout = 600s", [&](Rank& self) {
      Payload payload(kLong);
      await_both_rails(self, payload, "verbs/get");
      if (self.rank() == 0) {
        TestNic::current().set_link_up(false, first);
      }
      pass(self, payload, "verbs/get");
      if (self.rank() == 0) {
        TestNic::current().set_link_up(false, 1);
        std::this_thread::sleep_for(50ms);
        TestNic::current().set_link_up(true, first);
      }
      pass(self, payload, "verbs/get");
    });
  }
}

/// The test NIC's first device then registers no host memory, as one that has failed does not.
void refuse_memory_on_first_device() {
  static decltype(wpl::verbs::Api::reg_mr_iova2) usual = nullptr;
  auto& table = const_cast<wpl::verbs::Api&>(wpl::verbs::api());  // It ends with the test NIC.
  usual = table.reg_mr_iova2;
  table.reg_mr_iova2 = [](ibv_pd* pd, void* address, std::size_t bytes, std::uint64_t iova,
                          unsigned access) -> ibv_mr* {
    if (std::string_view(pd->context->device->name) == "test_nic0") {
      errno = EIO;
      return nullptr;
    }
    return usual(pd, address, bytes, iova, access);
  };
}

TEST(LostPath, MemoryIsRegisteredOnTheOtherPortWhenTheFirstHasFailed) {
  on_devices(kTwoRails, two_ports_each(), "", [](Rank& self) {
    Payload payload(kLong);
    await_both_rails(self, payload, "verbs/get");
    if (self.rank() == 0) {
      refuse_memory_on_first_device();
      TestNic::current().set_link_up(false, 0);
    }
    self.sync();
    pass(self, payload, "verbs/get");
  });
}

TEST(LostPath, ThePeerIsLostWithTheLastPath) {
  on_devices(kTwoRails, two_ports_each(), "network_timeout = 1s", [](Rank& self) {
    expect_usable(self);
    self.sync();
    TestNic::current().set_link_up(false, 0);
    TestNic::current().set_link_up(false, 1);
    expect_status(send(self, Payload(kLong), self.peer(), 0), WPL_ERR_PEER_LOST, {"rank"});
  });
}

}  // namespace
}  // namespace suite
