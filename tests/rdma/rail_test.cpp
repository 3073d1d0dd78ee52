// Several ports on the test NIC: which ones two ranks use, and how transfers are spread over them.
#include <filesystem>
#include <numeric>
#include <thread>

#include "rdma/rails.hpp"
#include "sys/topology.hpp"

namespace suite {
namespace {

constexpr std::size_t kEvenlyLong = 2 * kMiB;

class Striping : public testing::TestWithParam<std::string> {
 protected:
  static std::string settings() { return "rendezvous = " + GetParam(); }
  static std::string path() { return "verbs/" + GetParam(); }
};
INSTANTIATE_TEST_SUITE_P(, Striping, testing::Values("get", "put"));

TEST_P(Striping, GivesEachRailHalfOfALongMessageAndOneRailAShortOne) {
  for (const Kind kind : {Kind::kHost, Kind::kDouble}) {
    on_devices(
        kTwoRails, two_ports_each(), settings(),
        [&](Rank& self) {
          Payload payload(kEvenlyLong, kind);
          await_both_rails(self, payload, path());
          const TestNic::Counts before = counts(self);
          pass(self, payload, path());
          const TestNic::Counts after = counts(self);
          const std::size_t flushed = GetParam() == "put" ? 1 : 0;
          for (const std::size_t rail : {0, 1}) {
            EXPECT_EQ(bytes_on_rail(after, rail) - bytes_on_rail(before, rail),
                      kEvenlyLong / 2 + flushed);
          }
          EXPECT_EQ(after.registrations - before.registrations, kind == Kind::kHost ? 4 : 0);
          Payload shorter(100 * kKiB, kind);
          pass(self, shorter, path());
          const TestNic::Counts last = counts(self);
          EXPECT_EQ(last.reads + last.writes - after.reads - after.writes, 1 + flushed);
        },
        Gpu::kDouble);
  }
}

TEST_P(Striping, UsesBothCablesOfABond) {
  const NicFeatures bonds{.device_count = 2, .devices = {{{.is_bond = true}, {.is_bond = true}}}};
  on_devices(bonds, {"test_nic_bond_0", "test_nic_bond_1"}, settings(), [](Rank& self) {
    Payload payload(kEvenlyLong);
    const std::size_t mover = GetParam() == "put" ? 0 : 1;
    pass_until(self, payload, path(),
               [&](const TestNic::Counts& before, const TestNic::Counts& after) {
                 return std::ranges::all_of(std::array{0, 1}, [&](int cable) {
                   return after.transferred_bytes[mover].at(cable) -
                              before.transferred_bytes[mover].at(cable) >=
                          kEvenlyLong / 2;
                 });
               });
  });
}

TEST_P(Striping, AnAbandonedReceiveIsWrittenByNeitherRail) {
  on_devices(kTwoRails, two_ports_each(), settings(), [](Rank& self) {
    Payload payload(kEvenlyLong);
    const warpline::Region region = region_of(self, payload);
    await_both_rails(self, payload, path());
    TestNic::current().hold_transfers(true);
    self.sync();
    if (self.rank() == 0) {
      payload.fill(1);
    }
    wpl_request* request =
        self.rank() == 0 ? isend(self, payload, 1, 1) : irecv(self, payload, 0, 1);
    while (TestNic::current().counts().pending_transfers < 2) {
      self.progress_for(100us);
    }
    self.sync();
    if (self.rank() == 1) {
      expect_ok(wpl_abandon(request));
      payload.blank();
      TestNic::current().hold_transfers(false);
      expect_arrival(self, 0, 1, 1, kEvenlyLong);
      payload.expect_blank();
    } else {
      expect_ok(await(request));
    }
  });
}

TEST(Rails, APagedPutIsSpreadInChainsAndItsKeyDiesOnEveryPort) {
  on_devices(kTwoRails, two_ports_each(), "", [](Rank& self) {
    constexpr std::size_t kCount = 512;
    std::vector<std::uint64_t> backwards(kCount);
    std::iota(backwards.rbegin(), backwards.rend(), 0);
    const auto layout = warpline::Layout::pages(backwards, kEvenlyLong / kCount);
    Payload memory(kEvenlyLong);
    await_both_rails(self, memory, "verbs/get");
    const TestNic::Counts at_first = counts(self);
    {
      const warpline::Region region = region_of(self, memory);
      warpline::Window window(self.comm(), &region);
      const TestNic::Counts before = counts(self);
      if (self.rank() == 0) {
        memory.fill(77);
        window.iput(memory, 1, 0, {.local = layout, .remote = layout}).wait();
      }
      const TestNic::Counts after = counts(self);
      memory.expect(77);
      EXPECT_EQ(after.writes - before.writes, kCount);
      EXPECT_LE(after.transfer_doorbells - before.transfer_doorbells, kCount / 32 + 2);
      for (const std::size_t rail : {0, 1}) {
        EXPECT_GE(bytes_on_rail(after, rail) - bytes_on_rail(before, rail), kEvenlyLong / 4);
      }
    }
    EXPECT_EQ(counts(self).live_registrations, at_first.live_registrations);
  });
}

TEST(Rails, ARegionThatFitsOnOnlyOnePortIsCarriedByThat) {
  NicFeatures features = kTwoRails;
  features.locked_limit_bytes = 88 * kMiB;  // It holds the links' buffers and one MR for each rank.
  on_devices(features, two_ports_each(), "", [](Rank& self) {
    Payload payload(32 * kMiB);
    std::optional<warpline::Region> region;
    // The other rank's first MR must not be crowded out by our second.
    std::optional<Payload> ballast;
    std::optional<warpline::Region> ballast_region;
    if (self.rank() == 1) {
      ballast_region = region_of(self, ballast.emplace(16 * kMiB));
    }
    self.sync();
    if (self.rank() == 0) {
      region = region_of(self, payload);
    }
    self.sync();
    if (self.rank() == 1) {
      ballast_region.reset();
      region = region_of(self, payload);
    }
    const TestNic::Counts before = counts(self);
    pass(self, payload, "verbs/get");
    EXPECT_EQ(bytes_on_rail(counts(self), 0) - bytes_on_rail(before, 0), 32 * kMiB);
  });
}

// Of equally near ports the faster is the nearest, so rank 0 is on the even rail and rank 1 on the
// odd.
constexpr NicFeatures kCrossedRails{.device_count = 4,
                                    .devices = {{{0}, {1, true}, {0, true}, {1}}}};

TEST(Rails, RanksThatAreNearestDifferentRailsStillUseRdma) {
  const std::string log = on_devices(
      kCrossedRails, two_ports_each(), "network_timeout = 1s; log = warn",
      [](Rank& self) {
        for (const Kind kind : {Kind::kHost, Kind::kDouble}) {
          Payload payload(kEvenlyLong, kind);
          const warpline::Region region = region_of(self, payload);
          await_both_rails(self, payload, "verbs/get");
        }
        Payload memory = Payload::of(self.rank(), kEvenlyLong);
        const warpline::Region region = region_of(self, memory);
        warpline::Window window(self.comm(), &region);
        Payload copy(kEvenlyLong);
        EXPECT_STREQ(window.iget(copy, self.peer(), 0).wait().path, "verbs/get");
        copy.expect(self.peer());
        self.sync();
      },
      Gpu::kDouble);
  EXPECT_EQ(log, "");
}

void expect_paths_from_rank_0(Rank& self, const std::vector<std::string>& paths) {
  for (int peer = 1; peer < self.comm().size(); ++peer) {
    Payload payload = self.rank() == 0 ? Payload::of(peer, kLong) : Payload(kLong);
    if (self.rank() == 0) {
      EXPECT_EQ(self.comm().isend(payload, peer).wait().path, paths.at(peer - 1));
    } else if (self.rank() == peer) {
      EXPECT_EQ(self.comm().recv(payload, 0).path, paths.at(peer - 1));
      payload.expect(peer);
    }
  }
}

TEST(Rails, OnlyThePairsThatRdmaCannotJoinTakeTcpAndTheySayWhy) {
  const std::string log =
      on_devices(kTwoRails, {"test_nic0", "test_nic1", "test_nic2", "absent"},
                 "network_timeout = 1s; log = warn", [](Rank& self) {
                   expect_paths_from_rank_0(self, {"tcp/stream", "verbs/get", "tcp/stream"});
                   for (const std::size_t count : {1, 100'000}) {
                     std::vector<std::int64_t> values(count, self.rank() + 1);
                     self.comm().run(warpline::allreduce(values));
                     EXPECT_EQ(values, std::vector<std::int64_t>(count, 10));
                   }
                   // Rank 0 is asleep by the time that each of these comes, and either link must
                   // wake it.
                   for (const int sender : {1, 2}) {
                     self.sync();
                     if (self.rank() == sender) {
                       std::this_thread::sleep_for(30ms);
                       self.comm().send(Payload::of(sender, 8), 0, 5);
                     } else if (self.rank() == 0) {
                       Payload in(8);
                       self.comm().recv(in, WPL_ANY_SOURCE, 5);
                       in.expect(sender);
                     }
                   }
                 });
  expect_in(
      log,
      "rank 0: to 2 of 3 remote peers the network is TCP, not RDMA: rank 0's port test_nic0:1 at "
      "::ffff:192.0.2.1 does not reach rank 1's port test_nic1:1");
  expect_in(log, "rank 3: the network is TCP, not RDMA: no RDMA port can be used");
}

TEST(Rails, ASplitTakesThePathsThatItsParentHasFound) {
  on_devices(kCrossedRails, two_ports_each(), "network_timeout = 1s", [](Rank& self) {
    warpline::Comm part = self.comm().split(0).value();
    Payload payload = self.rank() == 0 ? Payload::of(4, kLong) : Payload(kLong);
    Request request = self.rank() == 0 ? part.isend(payload, 1) : part.irecv(payload, 0);
    EXPECT_STREQ(request.wait().path, "verbs/get");
    payload.expect(4);
  });
}

TEST(Rails, ASplitTakesTcpOnlyIfItKeepsAPairThatRdmaCannotJoin) {
  on_devices(kTwoRails, {"test_nic0", "test_nic1", "test_nic2", "test_nic3"},
             "network_timeout = 1s", [](Rank& self) {
               for (const bool by_rail : {true, false}) {
                 warpline::Comm part = self.comm().split(by_rail ? self.rank() % 2 : 0).value();
                 const int partner = (part.rank() + part.size() / 2) % part.size();
                 Payload in(kLong);
                 Request receive = part.irecv(in, partner);
                 part.send(Payload::of(5, kLong), partner);
                 EXPECT_STREQ(receive.wait().path, by_rail ? "verbs/get" : "tcp/stream");
                 in.expect(5);
               }
             });
}

TEST(Rails, StrictModeRefusesAPairOnTcpOnEveryRank) {
  run({.ranks = 3,
       .layout = Layout::kThreads,
       .nic = &kTwoRails,
       .transport = "tcp, verbs",
       .connected = false},
      [](Rank& self) {
        const std::string settings =
            fmt::format("nic = test_nic{}; network_timeout = 1s; strict = {}", self.rank(),
                        self.rank() == 2 ? "on" : "off");
        expect_refusal([&] { self.reconnect(settings); }, WPL_ERR_UNSUPPORTED,
                       {"not RDMA", "does not reach"});
      });
}

/// A sysfs with two PCI switches, each of which has a GPU and one of the test NIC's devices.
class TwoSwitches {
 public:
  static constexpr std::array kGpus{"0000:11:00.0", "0000:21:00.0"};

  TwoSwitches() {
    EXPECT_NE(mkdtemp(root.data()), nullptr);
    for (const int side : {0, 1}) {
      add_device(side, kGpus.at(side));
      const std::filesystem::path nic = fmt::format("{}/class/infiniband/test_nic{}", root, side);
      std::filesystem::create_directories(nic);
      std::filesystem::create_directory_symlink(
          add_device(side, fmt::format("0000:{}2:00.0", side + 1)), nic / "device");
    }
    wpl::substitute_sysfs(root.c_str());
  }
  TwoSwitches(const TwoSwitches&) = delete;
  TwoSwitches& operator=(const TwoSwitches&) = delete;
  ~TwoSwitches() {
    wpl::substitute_sysfs(nullptr);
    std::filesystem::remove_all(root);
  }

  std::string root = testing::TempDir() + "warpline-XXXXXX";

 private:
  std::string add_device(int side, const std::string& bus_id) const {
    std::string folder =
        fmt::format("{}/devices/pci0000:00/0000:{}0:00.0/{}", root, side + 1, bus_id);
    std::filesystem::create_directories(folder);
    std::filesystem::create_directories(root + "/bus/pci/devices");
    std::filesystem::create_directory_symlink(folder, root + "/bus/pci/devices/" + bus_id);
    return folder;
  }
};

TEST(Rails, EachGpuOfOneContextHasItsOwnNearestNic) {
  const TwoSwitches machine;
  const NicFeatures features{.device_count = 2, .sysfs = machine.root.c_str()};
  on_test_nic(features, "nic = test_nic*", [](Rank& self) {
    TestAccelerator::bus_id_of_thread = TwoSwitches::kGpus.at(self.rank());
    const std::string id = self.agree_on_id();
    const wpl_comm_options options{sizeof options, 0,       self.rank(), 2,
                                   id.c_str(),     nullptr, nullptr,     0};
    wpl_comm* comm = nullptr;
    expect_ok(wpl_comm_create(self.context()->handle(), &options, &comm));
    // Each rank reads what the other sends, and rank 1 reads twice as much.
    std::vector<std::byte> out(kEvenlyLong * (2 - self.rank()));
    std::vector<std::byte> in(kEvenlyLong * (1 + self.rank()));
    for (const int sender : {0, 1}) {
      expect_ok(self.rank() == sender
                    ? wpl_send(comm, out.data(), out.size(), self.peer(), 0, nullptr)
                    : wpl_recv(comm, in.data(), in.size(), self.peer(), 0, nullptr, nullptr));
    }
    EXPECT_EQ(counts(self).transferred_bytes.at(self.rank())[0], in.size());
    expect_ok(wpl_comm_destroy(comm));
  });
}

}  // namespace
}  // namespace suite
