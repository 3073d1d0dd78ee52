// Regions, and the registration of host memory, on the test NIC.
#include "harness/system.hpp"
#include "rdma/steps.hpp"

namespace suite {
namespace {

using warpline::Region;
using warpline::Registration;

std::span<std::byte> part_of(const Payload& payload, std::size_t from, std::size_t to) {
  return {payload.data() + from, to - from};
}

TEST(Regions, AreMadeWithoutANicAndSayWhyItHasNone) {
  run({.ranks = 1, .gpu = Gpu::kDouble, .transport = "shm"}, [](Rank& self) {
    const Payload host(kKiB);
    for (const bool on_demand : {false, true}) {
      const Region region = region_of(self, host, {.on_demand = on_demand});
      EXPECT_EQ(region.registration(), Registration::kNone);
      expect_in(region.reason(), "WARPLINE_TRANSPORT");
      region.prefetch(host);
    }
    EXPECT_EQ(Region::whole_address_space(self.context()).registration(), Registration::kNone);
    const Payload device(kKiB, Kind::kDouble);
    expect_refusal([&] { std::ignore = region_of(self, device, {.on_demand = true}); },
                   WPL_ERR_UNSUPPORTED, {"on-demand", "host memory"});
  });
}

TEST(Regions, BadArgumentsAreRefused) {
  on_test_nic({}, "", [](Rank& self) {
    const Payload host(8 * kKiB);
    const auto create = [&](const void* data, std::size_t bytes, wpl_region_options options) {
      options.struct_bytes = sizeof options;
      wpl_region* region = nullptr;
      const wpl_status status =
          wpl_region_create(self.context()->handle(), data, bytes, &options, &region);
      EXPECT_EQ(region, nullptr);
      return status;
    };
    const Pages unmapped = Pages::reserve(4 * kMiB);
    expect_invalid(create(nullptr, 8, {}), {"NULL"});
    expect_invalid(create(host.data(), SIZE_MAX, {0, WPL_REGION_ON_DEMAND, 0, 0, 0, nullptr}),
                   {"negative"});
    expect_invalid(create(unmapped.data(), 8, {}), {"not writable"});
    expect_invalid(create(host.data(), 8, {0, 64, 0, 0, 0, nullptr}), {"unknown flags"});
    expect_invalid(create(host.data(), 8, {0, 0, 0, 5, 0, nullptr}), {"WPL_REGION_DMA_BUF"});
    expect_invalid(create(host.data(), 8, {0, 0, 0, 0, 1, nullptr}), {"reserved"});
    expect_invalid(create(host.data(), 8, {0, WPL_REGION_DMA_BUF, 0, -1, 0, nullptr}),
                   {"descriptor"});
    expect_invalid(create(host.data(), 8, {0, WPL_REGION_DMA_BUF, 1, 1, 0, nullptr}), {"page"});
    expect_invalid(wpl_region_create(nullptr, host.data(), 8, nullptr, nullptr), {"region"});
    expect_invalid(wpl_region_prefetch(nullptr, host.data(), 8), {"region"});
    const Region region = region_of(self, part_of(host, 0, kKiB));
    expect_invalid(wpl_region_prefetch(region.handle(), host.data() + 1, kKiB), {"not all in"});
    EXPECT_EQ(region_of(self, {nullptr, 0}).registration(), Registration::kNone);
    wpl_region_info unsized{};
    expect_invalid(wpl_region_query(region.handle(), &unsized), {"struct_bytes"});
    wpl_region_destroy(nullptr);
  });
}

TEST(Regions, SaveTheCopyAndTheRegistrationWhileTheyLive) {
  on_test_nic({}, "", [](Rank& self) {
    Payload payload(kMiddling);
    pass(self, payload, "verbs/stream");
    std::optional<Region> region;
    if (self.rank() == 0) {
      region = region_of(self, payload);
    }
    pass(self, payload, "verbs/stream");
    region = region_of(self, payload);
    EXPECT_EQ(region->registration(), Registration::kPinned);
    EXPECT_EQ(region->reason(), "");
    EXPECT_EQ(region->nic(), "test_nic0:1");
    const TestNic::Counts before = counts(self);
    pass(self, payload, "verbs/get");
    EXPECT_EQ(counts(self).registrations, before.registrations);
    region.reset();
    EXPECT_EQ(counts(self).live_registrations, before.live_registrations - 2);
    pass(self, payload, "verbs/stream");
  });
}

TEST(Regions, MayOverlapAndRepeat) {
  on_test_nic({}, "", [](Rank& self) {
    Payload payload(kMiddling);
    const Region head = region_of(self, part_of(payload, 0, kMiddling - 1));
    const Region tail = region_of(self, part_of(payload, 1, kMiddling));
    pass(self, payload, "verbs/stream");
    std::optional<Region> first = region_of(self, payload);
    const Region second = region_of(self, payload);
    const Region tiny = region_of(self, part_of(payload, 0, 40));
    pass(self, payload, "verbs/get");
    first.reset();
    pass(self, payload, "verbs/get");
  });
}

TEST(Regions, MayBeDestroyedWhileAMessageUsesThem) {
  on_test_nic({}, "", [](Rank& self) {
    Payload payload = self.rank() == 0 ? Payload::of(1, kMiddling) : Payload(kMiddling);
    std::optional<Region> region = region_of(self, payload);
    TestNic::current().hold_transfers(true);
    self.sync();
    Request request =
        self.rank() == 0 ? self.comm().isend(payload, 1) : self.comm().irecv(payload, 0);
    while (TestNic::current().counts().reads == 0) {
      self.progress_for(100us);
    }
    region.reset();
    self.sync();
    TestNic::current().hold_transfers(false);
    EXPECT_STREQ(request.wait().path, "verbs/get");
    payload.expect(1);
  });
}

TEST(Regions, OfReadOnlyMemoryServeSends) {
  on_test_nic({}, "", [](Rank& self) {
    const Pages pages(kMiddling, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS);
    const std::span<std::byte> bytes(pages.data(), kMiddling);
    if (self.rank() == 0) {
      write_pattern(bytes, 1);
      checked(mprotect(pages.data(), kMiddling, PROT_READ), "mprotect");
      expect_refusal([&] { std::ignore = region_of(self, bytes); }, WPL_ERR_INVALID, {"writable"});
      const Region region = region_of(self, bytes, {.read_only = true});
      self.comm().send(bytes, 1);
    } else {
      const Region region = region_of(self, bytes);
      EXPECT_STREQ(self.comm().recv(bytes, 0).path, "verbs/get");
      EXPECT_EQ(match_pattern(bytes, 1), kMiddling);
    }
  });
}

TEST(Registering, OutsideARegionLastsForOneMessage) {
  for (const std::string way : {"get", "put"}) {
    on_test_nic({}, "rendezvous = " + way, [&](Rank& self) {
      Payload payload(kLong);
      const TestNic::Counts before = counts(self);
      pass(self, payload, "verbs/" + way);
      pass(self, payload, "verbs/" + way);
      const TestNic::Counts after = counts(self);
      EXPECT_EQ(after.registrations, before.registrations + 4);
      EXPECT_EQ(after.live_registrations, before.live_registrations);
      EXPECT_EQ(way == "get" ? after.read_bytes : after.written_bytes, 2 * kLong);
    });
  }
}

TEST(Registering, PastALimitIsRefusedForARegionAndStreamedForAMessage) {
  const auto check = [](const NicFeatures& features, const char* words) {
    const std::string log = on_test_nic(features, "log = warn", [&](Rank& self) {
      Payload payload(64 * kMiB);
      expect_refusal([&] { std::ignore = region_of(self, payload); }, WPL_ERR_RESOURCE,
                     {"64 MiB", "test_nic0", words});
      pass(self, payload, "verbs/stream");
      expect_usable(self);
    });
    expect_in(log, "is streamed, not verbs/get: cannot register 64 MiB");
  };
  check({.max_region_bytes = 8 * kMiB}, "at most 8 MiB");
  check({.locked_limit_bytes = 16 * kMiB}, "");
}

TEST(Registering, AnAllocatedRegionPastTheLockedLimitIsMadeAndSaysWhyItIsStreamed) {
  on_test_nic({.locked_limit_bytes = 16 * kMiB}, "", [](Rank& self) {
    const Region region = Region::allocate(64 * kMiB, {.context = self.context()});
    EXPECT_EQ(region.registration(), warpline::Registration::kNone);
    expect_in(region.reason(), "cannot register 64 MiB");
    const std::span message = region.allocated().first(kMiddling);
    if (self.rank() == 0) {
      write_pattern(message, 1);
      self.comm().send(message, 1);
    } else {
      EXPECT_STREQ(self.comm().recv(message, 0).path, "verbs/stream");
      EXPECT_EQ(match_pattern(message, 1), message.size());
    }
  });
}

TEST(OnDemand, TheWholeAddressSpaceDoesWithoutRelaxedOrderingWhereThatIsRefused) {
  on_test_nic({.odp = true, .implicit_odp = true, .relaxes_implicit_odp = false}, "",
              [](Rank& self) {
                const Region all = Region::whole_address_space(self.context());
                EXPECT_EQ(all.registration(), warpline::Registration::kOnDemand);
                EXPECT_GE(counts(self).implicit_registrations, 1);
              });
}

TEST(OnDemand, IsAnErrorOnANicWithoutIt) {
  on_test_nic({}, "", [](Rank& self) {
    const Payload payload(kKiB);
    expect_refusal([&] { std::ignore = region_of(self, payload, {.on_demand = true}); },
                   WPL_ERR_UNSUPPORTED, {"test_nic0", "no on-demand paging"});
  });
  on_test_nic({.odp = true}, "", [](Rank& self) {
    expect_refusal([&] { std::ignore = Region::whole_address_space(self.context()); },
                   WPL_ERR_UNSUPPORTED, {"test_nic0", "no implicit"});
  });
}

TEST(OnDemand, IsUsedOnlyForTheOperationsThatTheNicCanPage) {
  struct Case {
    std::uint32_t operations;
    const char* way;
    std::size_t registrations;
  };
  constexpr std::uint32_t kRead = IBV_ODP_SUPPORT_READ;
  constexpr std::uint32_t kWrite = IBV_ODP_SUPPORT_WRITE;
  for (const Case& each : {Case{kRead, "get", 0}, Case{kRead, "put", 2}, Case{kWrite, "get", 2},
                           Case{kWrite, "put", 1}, Case{kRead | kWrite, "put", 0}}) {
    on_test_nic({.odp = true, .odp_operations = each.operations},
                fmt::format("rendezvous = {}", each.way), [&](Rank& self) {
                  Payload payload(kMiddling);
                  const Region region = region_of(self, payload, {.on_demand = true});
                  EXPECT_EQ(region.registration(), Registration::kOnDemand);
                  const std::size_t before = counts(self).registrations;
                  pass(self, payload, fmt::format("verbs/{}", each.way));
                  EXPECT_EQ(counts(self).registrations, before + each.registrations);
                });
  }
}

TEST(OnDemand, PrefetchesIfTheNicCan) {
  for (const bool able : {true, false}) {
    on_test_nic({.odp = true, .implicit_odp = true, .prefetch = able}, "", [&](Rank& self) {
      const Payload payload(kMiddling);
      region_of(self, payload).prefetch(payload);
      EXPECT_EQ(counts(self).prefetches, 0);
      region_of(self, payload, {.on_demand = true}).prefetch(part_of(payload, 5, 9000));
      Region::whole_address_space(self.context()).prefetch(payload);
      EXPECT_EQ(counts(self).prefetches, able ? 4 : 0);
    });
  }
}

TEST(OnDemand, TheWholeAddressSpaceIsOneRegistrationThatPeersCannotUse) {
  on_test_nic({.odp = true, .implicit_odp = true}, "", [](Rank& self) {
    std::optional<Region> first = Region::whole_address_space(self.context());
    std::optional<Region> second = Region::whole_address_space(self.context());
    EXPECT_EQ(counts(self).implicit_registrations, 1);
    first.reset();
    // Whichever rank has a region lends its keys, and the other moves the bytes.
    Payload payload(kMiddling);
    for (const int fd_server : {0, 1}) {
      const Region region =
          region_of(self, part_of(payload, 0, self.rank() == fd_server ? kMiddling : 0));
      const std::size_t before = counts(self).registrations;
      pass(self, payload, fd_server == 0 ? "verbs/get" : "verbs/put");
      EXPECT_EQ(counts(self).registrations, before);
    }
    pass(self, payload, "verbs/stream");
    second.reset();
    const TestNic::Counts after = counts(self);
    EXPECT_EQ(after.implicit_registrations, 0);
    EXPECT_EQ(after.implicit_with_remote_access, 0);
  });
}

}  // namespace
}  // namespace suite
