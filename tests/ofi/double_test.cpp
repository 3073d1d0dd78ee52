// What no provider on an ordinary machine shows: the modes of real NICs, GPU memory, and faults.
#include <gtest/gtest.h>

#include <cstring>
#include <thread>

#include "core/comm.hpp"
#include "doubles/test_accelerator.hpp"
#include "ofi/steps.hpp"
#include "transport/ofi/wire.hpp"

namespace suite {

namespace {

using testing::IsSubstring;
using warpline::Region;
using wpl::ofi::SendHeader;

SendHeader header_of(std::span<const std::byte> message) {
  SendHeader header{};
  std::memcpy(&header, message.data(), sizeof header);
  return header;
}

class OfiModes : public testing::TestWithParam<FabricFeatures> {};
INSTANTIATE_TEST_SUITE_P(, OfiModes, testing::Values(kLikeEfa, kLikeCxi, kLikeOpx, kFussiest),
                         testing::PrintToStringParamName());

TEST_P(OfiModes, FramesKeepTheirOrderThroughRefusalsAndSwappedCompletions) {
  on_fabric(GetParam(), "", [](Rank& self) {
    constexpr std::array<std::size_t, 9> kSizes{0, 40, 41, 168, 169, 1000, 1001, 8, 32 * kKiB};
    for (std::uint64_t number = 0; number < 3 * wpl::ofi::kCredits; ++number) {
      const std::size_t bytes = kSizes.at(number % kSizes.size());
      if (self.rank() == 0) {
        expect_ok(send(self, Payload::of(number, bytes), 1, 0));
      } else {
        expect_arrival(self, 0, 0, number, bytes);
      }
    }
    EXPECT_GT(TestFabric::counts().refusals, 0U);
  });
}

TEST_P(OfiModes, HostAndGpuMemoryGoStraight) {
  for (const std::string verb : {"get", "put"}) {
    on_fabric(GetParam(), "strict = on; rendezvous = " + verb, [&](Rank& self) {
      TestAccelerator::current().require_flush(true);
      for (const Kind kind : {Kind::kHost, Kind::kDouble, Kind::kDoubleSecond}) {
        expect_path_of_one(self, kind, ("ofi/" + verb).c_str(), 8);
        expect_path_of_one(self, kind, ("ofi/" + verb).c_str());
      }
    });
  }
}

TEST_P(OfiModes, WindowsUseKeysThatLast) {
  const bool is_relayed = (GetParam().mr_mode & FI_MR_ENDPOINT) != 0;
  on_fabric(GetParam(), "", [&](Rank& self) {
    Payload memory = self.rank() == 0 ? Payload::of(1, kTransferBytes, Kind::kDouble)
                                      : Payload(kTransferBytes, Kind::kDouble);
    const Region region(memory, {self.context()});
    EXPECT_EQ(region.registration(), warpline::Registration::kPeerMemory) << region.reason();
    warpline::Window window(self.comm(), &region);
    if (self.rank() == 0) {
      EXPECT_STREQ(window.iput(memory, 1, 0).wait().path, is_relayed ? "ofi/staged" : "ofi/put");
    }
    self.comm().barrier();
    memory.expect(1);
  });
}

TEST_P(OfiModes, AnAbandonedReadWritesNothingMore) {
  on_fabric(GetParam(), "", [](Rank& self) {
    expect_path_of_one(self, Kind::kHost, "ofi/get");
    if (self.rank() == 0) {
      expect_ok(
          send(self, Payload::of(2, kTransferBytes), 1, 0, With().protocol(Protocol::kDirect)));
    } else {
      TestFabric::hold_transfers(true);
      static_cast<void>(self.comm().probe(0, 0));
      Payload abandoned(kTransferBytes);
      expect_status(recv(self, abandoned, 0, 0, With().timeout(20ms)), WPL_ERR_TIMEOUT, {"NIC"});
      TestFabric::hold_transfers(false);
      EXPECT_EQ(expect_arrival(self, 0, 0, 2, kTransferBytes), "ofi/stream");
      abandoned.expect_blank();
    }
    expect_path_of_one(self, Kind::kHost, "ofi/get");
  });
}

TEST(OfiDouble, AShortMessageIsOneInject) {
  on_fabric(kLikeCxi, "", [](Rank& self) {
    for (int round = 0; round < 50; ++round) {
      pass_one(self, 8, Kind::kHost, Protocol::kAuto);
    }
    EXPECT_EQ(TestFabric::counts().sends, 0U);
    EXPECT_EQ(self.rank() == 1 ? TestFabric::counts().injects : 50, 50U);
  });
}

TEST(OfiDouble, SlingshotRegistersNothingForASingleTransfer) {
  FabricFeatures without_gpus = kLikeCxi;
  without_gpus.has_hmem = false;
  for (const FabricFeatures& features : {kLikeCxi, without_gpus}) {
    on_fabric(features, "", [&](Rank& self) {
      expect_path_of_one(self, Kind::kHost, "ofi/get");
      expect_path_of_one(self, Kind::kDouble, features.has_hmem ? "ofi/get" : "ofi/staged");
      EXPECT_EQ(TestFabric::counts().own_registrations, 0U);
    });
  }
}

TEST(OfiDouble, SlingshotStagesGpuMemoryIfItWouldIgnoreDescriptors) {
  FabricFeatures features = kLikeCxi;
  features.has_hybrid_descriptors = false;
  on_fabric(features, "", [](Rank& self) {
    const Payload memory(100, Kind::kDouble);
    EXPECT_PRED_FORMAT2(IsSubstring, "no hybrid MR descriptors",
                        Region(memory, {self.context()}).reason());
    expect_path_of_one(self, Kind::kDouble, "ofi/staged");
    expect_path_of_one(self, Kind::kHost, "ofi/get");
    EXPECT_GT(TestFabric::counts().own_registrations, 0U);
  });
}

TEST(OfiDouble, GpuMemoryIsStagedIfTheProviderCannotReachItOrWouldCallCuda) {
  for (const auto& [features, why] : {std::pair(FabricFeatures{.has_hmem = false}, "no FI_HMEM"),
                                      {{.copies_by_cuda = true}, "without calling CUDA"}}) {
    on_fabric(features, "", [reason = why](Rank& self) {
      const Payload memory(100, Kind::kDouble);
      EXPECT_PRED_FORMAT2(IsSubstring, reason, Region(memory, {self.context()}).reason());
      expect_path_of_one(self, Kind::kDouble, "ofi/staged");
      expect_path_of_one(self, Kind::kHost, "ofi/get");
    });
  }
}

TEST(OfiDouble, GpuMemoryIsNotRegisteredWhileAStreamMayWaitForUs) {
  on_fabric(kLikeEfa, "", [](Rank& self) {
    warpline::Comm comm = self.make_comm(true);
    if (self.rank() == 0) {
      wpl::NonBlockingAccelerator& guard =
          *reinterpret_cast<wpl::Comm*>(comm.handle())->context().accelerator();
      const Payload loose(kTransferBytes, Kind::kDouble);
      const Payload kept(kTransferBytes, Kind::kDouble);
      static_cast<void>(guard.open_port(0));
      const Region region(kept, {self.context()});
      EXPECT_EQ(comm.query_path(kept, 1).path, "ofi/get");
      EXPECT_PRED_FORMAT2(IsSubstring, "make the buffer a region",
                          comm.query_path(loose, 1).rejected);
      EXPECT_EQ(TestFabric::counts().gpu_registrations, 1U);
      guard.close_port();
      EXPECT_EQ(comm.query_path(loose, 1).path, "ofi/get");
    }
    self.sync();
  });
}

TEST(OfiDouble, FreedGpuMemoryLosesItsRegistration) {
  on_fabric(kLikeCxi, "", [](Rank& self) {
    expect_path_of_one(self, Kind::kDouble, "ofi/get");
    sleep_until([] { return TestFabric::counts().gpu_registrations == 0; });
  });
}

TEST(OfiDouble, AMessageIsStreamedIfItsTransferCannotBeMade) {
  for (const auto spoil : {TestFabric::fail_transfers, TestFabric::refuse_endpoints}) {
    on_fabric(kLikeEfa, "", [&](Rank& self) {
      self.sync();
      spoil(true);
      expect_path_of_one(self, Kind::kHost, "ofi/stream");
      self.sync();
      spoil(false);
      expect_usable(self);
    });
  }
}

TEST(OfiDouble, AProviderThatCannotSendLosesThePeerAndSaysWhy) {
  for (const auto& [how, words] : {std::pair(&TestFabric::fail_sends, "cannot send with"),
                                   {&TestFabric::refuse_sends, "could not reach it"}}) {
    on_fabric(kFussiest, "start_timeout = 1s", [spoil = how, why = words](Rank& self) {
      if (self.rank() == 0) {
        spoil(true);
        expect_ok(send(self, Payload(8), 1, 0));
      }
      Payload in(8);
      EXPECT_NE(recv(self, in, self.peer(), 0), WPL_OK);
      EXPECT_PRED_FORMAT2(IsSubstring, why, wpl_last_error());
    });
  }
}

TEST(OfiDouble, AStrangersSendsAreDropped) {
  on_fabric(kLikeEfa, "", [](Rank& self) {
    expect_usable(self);
    self.sync();
    // Each is right but for its token, or its length.
    for (std::uint16_t number = 0; self.rank() == 0 && number < 100; ++number) {
      const SendHeader header{7, number, number % 3U, static_cast<std::uint16_t>(number / 3),
                              0, {}};
      std::vector<std::byte> message(number % 10 == 9 ? 2 * wpl::ofi::kBufferBytes : 32);
      std::memcpy(message.data(), &header, sizeof header);
      TestFabric::send_as_stranger(message);
      TestFabric::send_as_stranger(std::span(message).first(number % sizeof header));
    }
    self.sync();
    expect_usable(self);
    Payload in(8);
    expect_status(recv(self, in, kAnySource, 7, With().timeout(5ms)), WPL_ERR_TIMEOUT);
  });
}

TEST(OfiDouble, APeerThatBreaksTheWireFormatIsLost) {
  using wpl::ofi::SendType;
  struct Case {
    SendType type;
    std::uint16_t number;
    const char* words;
  };
  for (const Case& each :
       {Case{SendType{9}, 0, "malformed"}, Case{SendType::kCredit, 0, "never sent"},
        Case{SendType::kFrame, wpl::ofi::kCredits, "far out of order"}}) {
    on_fabric(kLikeEfa, "", [&](Rank& self) {
      Payload data(8);
      if (self.rank() == 1) {
        expect_status(recv(self, data, 0, 7), WPL_ERR_PROTOCOL, {"rank 0", each.words});
        return;
      }
      TestFabric::intercept([&](std::vector<std::byte>& message) {
        SendHeader header = header_of(message);
        header.type = each.type;
        header.number = each.number;
        std::memcpy(message.data(), &header, sizeof header);
      });
      expect_ok(send(self, data, 1, 7));
      expect_status(recv(self, data, 1, 7), WPL_ERR_PEER_LOST, {each.words});
    });
  }
}

TEST(OfiDouble, AProviderWithAModeThatWeLackIsNotUsed) {
  const TestFabric fabric({.mr_mode = FI_MR_RAW});
  run({.ranks = 1, .settings = "transport = ofi; ofi_provider = test"}, [](Rank& self) {
    const Payload memory(100);
    EXPECT_PRED_FORMAT2(IsSubstring, "no reliable datagram endpoint from test",
                        Region(memory, {self.context()}).reason());
  });
}

TEST(OfiDouble, TheNicsOfAMachineNeedNoProviderNamed) {
  for (const FabricFeatures& features : {kLikeEfa, kLikeCxi, kLikeOpx}) {
    const TestFabric fabric(features);
    run({.ranks = 1, .settings = "transport = ofi"}, [&](Rank& self) {
      const Payload memory(100);
      EXPECT_EQ(Region(memory, {self.context()}).nic(), fmt::format("{}/test_nic0", features.name));
    });
  }
}

}  // namespace
}  // namespace suite
