// GPU memory that a NIC reads and writes. The NIC is always the test's.
#include "rdma/steps.hpp"

namespace suite {
namespace {

using warpline::Region;
using warpline::Registration;

TEST(GpuDirect, TakesDmaBufElsePeerMemoryElseStages) {
  struct Case {
    NicFeatures features;
    bool driver_exports;
    Registration registration;
    const char* reason;
  };
  for (const Case& each : {
           Case{{.peer_memory = true}, true, Registration::kDmaBuf, ""},
           Case{{.dma_buf = false, .peer_memory = true}, true, Registration::kPeerMemory, ""},
           Case{{.peer_memory = true}, false, Registration::kPeerMemory, ""},
           Case{{.dma_buf = false}, true, Registration::kNone, "nvidia_peermem"},
       }) {
    const std::string log = on_test_nic(each.features, "log = warn", [&](Rank& self) {
      TestAccelerator::current().refuse_dma_buf(!each.driver_exports);
      Payload payload(kMiddling, Kind::kDouble, 24);
      const char* path = each.registration == Registration::kNone ? "verbs/staged" : "verbs/get";
      pass(self, payload, path);
      const std::size_t exports = TestAccelerator::current().counts().exports;
      self.sync();
      pass(self, payload, path);
      EXPECT_EQ(TestAccelerator::current().counts().exports, exports) << "the outcome is cached";
      self.sync();
      const Region region = region_of(self, payload);
      EXPECT_EQ(region.registration(), each.registration);
      expect_in(region.reason(), each.reason);
      pass(self, payload, path);
    });
    EXPECT_EQ(log.find("is staged, not verbs/get") != std::string::npos, *each.reason != 0) << log;
  }
}

TEST(GpuDirect, MemoryThatTheDriverWithholdsIsStaged) {
  on_test_nic({.peer_memory = true}, "", [](Rank& self) {
    TestAccelerator::current().refuse_nic_access(true);
    Payload payload(kLong, Kind::kDouble);
    pass(self, payload, "verbs/staged", Protocol::kDirect);
    EXPECT_EQ(counts(self).gpu_registrations, 0);
  });
}

TEST(GpuDirect, TakesTheCallersDmaBuf) {
  on_test_nic({}, "", [](Rank& self) {
    TestAccelerator& gpu = TestAccelerator::current();
    Payload payload(kMiddling, Kind::kDoublePrivate);
    wpl::Allocation whole;
    ASSERT_TRUE(gpu.locate(payload.data(), whole));
    std::byte* const start = whole.base - reinterpret_cast<std::uintptr_t>(whole.base) % 4096;
    const auto offset = static_cast<std::uint64_t>(payload.data() - start);
    const std::size_t pages = (offset + kMiddling + 4095) / 4096 * 4096;
    const auto lend = [&](std::size_t bytes) {
      const wpl::Fd fd = gpu.export_dma_buf(whole.device, {start, bytes});
      return region_of(self, payload, {.dma_buf_fd = fd.get(), .dma_buf_offset = offset});
    };
    expect_refusal([&] { std::ignore = lend(4096); }, WPL_ERR_DEVICE, {"dma-buf"});
    const Region region = lend(pages);
    EXPECT_EQ(region.registration(), Registration::kDmaBuf);
    self.sync();
    gpu.refuse_dma_buf(true);
    pass(self, payload, "verbs/get");
  });
}

TEST(GpuDirect, IncomingWritesAreFlushedBeforeTheReceiveEnds) {
  for (const std::string way : {"get", "put"}) {
    on_test_nic({}, "rendezvous = " + way, [&](Rank& self) {
      TestAccelerator::current().require_flush(true);
      for (const std::size_t bytes : {std::size_t{1}, std::size_t{64}, kLong}) {
        Payload payload(bytes, Kind::kDouble);
        pass(self, payload, "verbs/" + way, Protocol::kDirect);
      }
      EXPECT_EQ(TestAccelerator::current().counts().flushes, 3);
    });
  }
}

TEST(GpuDirect, NoRegistrationOutlivesItsAllocation) {
  on_test_nic({}, "", [](Rank& self) {
    for (int round = 0; round < 5; ++round) {  // Each round's memory is at the last one's address.
      Payload payload(kMiddling, Kind::kDouble);
      pass(self, payload, "verbs/get");
      EXPECT_EQ(counts(self).live_gpu_registrations, 2);
      self.sync();
    }
    sleep_until([] { return TestNic::current().counts().live_gpu_registrations == 0; });
  });
}

TEST(GpuDirect, ChunksAreRegisteredOnceUntilOneIsReplaced) {
  on_test_nic({}, "", [](Rank& self) {
    {
      Payload payload(2 * kChunkBytes + kMiddling, Kind::kDoubleChunks);
      for (int round = 0; round < 3; ++round) {
        pass(self, payload, "verbs/get");
        EXPECT_EQ(counts(self).gpu_registrations, 2);
      }
      std::byte* const middle = payload.allocation().data() + kChunkBytes;
      memory(Kind::kDoubleChunks).unmap_chunk(middle);
      memory(Kind::kDoubleChunks).map_chunk(middle);
      payload.blank();
      pass(self, payload, "verbs/get");
      const TestNic::Counts after = counts(self);
      EXPECT_EQ(after.gpu_registrations, 4);
      EXPECT_EQ(after.live_gpu_registrations, 2);
      Payload shorter(kMiddling, Kind::kDoubleChunks);
      pass(self, shorter, "verbs/get");
    }
    sleep_until([] { return TestNic::current().counts().live_gpu_registrations == 0; });
  });
}

TEST(GpuDirect, AFullBarEvictsAndThenTakesOnlyTheBuffer) {
  on_test_nic({.bar_bytes = 5 * kMiB}, "", [](Rank& self) {
    std::vector<Payload> payloads;
    for (int i = 0; i < 4; ++i) {
      pass(self, payloads.emplace_back(kLong, Kind::kDouble), "verbs/get");
    }
    Payload vast(8 * kMiB, Kind::kDouble);
    if (self.rank() == 0) {
      vast.fill(1);
      self.comm().send({vast.data(), kMiB}, 1);
    } else {
      EXPECT_STREQ(self.comm().recv(vast, 0).path, "verbs/get");
      vast.expect_part(1, kMiB);
    }
    self.sync();
    const std::size_t exports = self.value_of(1, TestAccelerator::current().counts().exports);
    self.rank() == 0 ? self.comm().send({vast.data(), 8}, 1) : void(self.comm().recv(vast, 0));
    EXPECT_EQ(TestAccelerator::current().counts().exports, exports) << "it is not tried again";
    self.sync();
    pass(self, vast, "verbs/staged");
  });
}

/// Registers an unaligned range of real GPU memory, and sends it if the driver lets the NIC have
/// it.
void pass_cuda_memory(Rank& self, Kind kind, std::size_t bytes) {
  const Step step(self, fmt::format("{} bytes of {}", bytes, name(kind)));
  Payload payload(bytes, kind, 21);
  const Region region = region_of(self, payload);
  if (kind == Kind::kCuda || kind == Kind::kCudaExportable) {
    EXPECT_EQ(region.registration(), Registration::kDmaBuf) << region.reason();
  } else if (kind == Kind::kCudaManaged) {
    expect_in(region.reason(), "managed");
  }
  const bool staged = region.registration() == Registration::kNone;
  pass(self, payload, staged ? "verbs/staged" : "verbs/get", Protocol::kDirect);
}

TEST(GpuDirect, CudaExportsEachKindOfMemoryOrSaysWhyNot) {
  on_test_nic(
      {}, "",
      [](Rank& self) {
        for (const Kind kind : {Kind::kCuda, Kind::kCudaPool, Kind::kCudaChunks,
                                Kind::kCudaExportable, Kind::kCudaManaged}) {
          pass_cuda_memory(self, kind, 40);
          pass_cuda_memory(self, kind, kind == Kind::kCudaManaged ? 9001 : 5 * kMiB + 77);
        }
      },
      Gpu::kCuda);
}

}  // namespace
}  // namespace suite
