// The path query tells the truth, and strict mode turns each fallback into an error.
#include <gtest/gtest.h>

#include "doubles/test_accelerator.hpp"
#include "harness/gpus.hpp"
#include "harness/routes.hpp"
#ifdef WARPLINE_HAS_VERBS
#include "doubles/test_nic.hpp"
#endif

namespace suite {
namespace {

using testing::IsSubstring;
using warpline::PathInfo;
using warpline::Receiver;

class Paths : public RouteTest {};
SUITE_ON_EVERY_PLATFORM(Paths);

TEST_P(Paths, TheQueryNamesWhatTheCompletionWillAndStrictModeLetsItPass) {
  const Platform& platform = GetParam();
  if (transports().front().is_rdma() && platform.gpu != Gpu::kNone && !platform.has_test_nic) {
    GTEST_SKIP() << "this network cannot reach a GPU, so these routes are fallbacks";
  }
  if (platform.gpu != Gpu::kNone && !gpus_map_each_other()) {
    GTEST_SKIP() << "these GPUs cannot map each other, so these routes are fallbacks";
  }
  run(platform.job(), [&](Rank& self) {
    for (const Route& route : routes(platform.gpu, platform.nic())) {
      const Step step(self, route.name);
      self.reconnect(route.settings);
      const bool may_read = self.value_of(1, self.may_read(0));
      self.reconnect(route.settings + (may_read ? "; strict = on" : ""));
      if (self.rank() == 1) {
        Payload in = route.destination();
        Request receive = self.comm().irecv(in, 0, kAnyTag);
        self.signal(0);
        expect_message(receive.wait(), 0, 7, route.bytes);
        in.expect(1);
        continue;
      }
      const Payload out = route.source(1);
      const PathInfo info = self.comm().query_path(
          out, 1, {route.protocol}, route.to == Kind::kHost ? Receiver::kHost : Receiver::kGpu);
      EXPECT_FALSE(info.is_fallback) << info.rejected;
      self.await_signal(1);
      Completion completion{};
      int cookie = 0;  // With one, even a send that ends at once has a completion.
      wpl_request* send = isend(self, out, 1, 7, route.options().queue(nullptr, &cookie));
      expect_ok(await(send, &completion));
      // Whether a sender keeps up is a matter of timing, and a sandbox may forbid the other way.
      const bool may_differ = info.assumed.find("keeps calling") != std::string::npos ||
                              (!may_read && info.path == "shm/direct");
      if (!may_differ || !std::string_view(completion.path).starts_with("shm/")) {
        EXPECT_EQ(info.path, completion.path) << info.rejected;
      }
    }
  });
}

TEST(PathQuery, SaysWhyEachFasterPathIsRejected) {
  run({.gpu = Gpu::kDouble, .transport = "auto"}, [](Rank& self) {
    const auto query = [&](const Payload& payload, Receiver receiver = Receiver::kAlike) {
      return self.comm().query_path(payload, self.peer(), {}, receiver);
    };
    EXPECT_EQ(query(Payload(8)).rejected, "");
    EXPECT_EQ(query(Payload(49)).rejected, "shm/inline: it is longer than 48 bytes");
    EXPECT_PRED_FORMAT2(IsSubstring, "shm/staged", query(Payload(8), Receiver::kGpu).assumed);
    const PathInfo streamed = query(Payload(kMiB));
    EXPECT_EQ(streamed.path, "shm/buffered");
    EXPECT_PRED_FORMAT2(IsSubstring, "limit of 32 KiB\nshm/direct: streaming", streamed.rejected);

    const Payload on_gpu(kMiB, Kind::kDouble);
    EXPECT_PRED_FORMAT2(IsSubstring, "can reach the buffer", query(on_gpu).assumed);
    EXPECT_PRED_FORMAT2(IsSubstring, "in host memory", query(on_gpu, Receiver::kHost).rejected);
    const PathInfo unmappable = query(Payload(kMiB, Kind::kDoublePrivate));
    EXPECT_EQ(unmappable.path, "shm/staged");
    EXPECT_TRUE(unmappable.is_fallback);
    EXPECT_PRED_FORMAT2(IsSubstring, "cuda_ipc/direct: ", unmappable.rejected);

    self.reconnect("transport = shm");
    EXPECT_FALSE(query(on_gpu).is_fallback);
    EXPECT_PRED_FORMAT2(IsSubstring, "WARPLINE_TRANSPORT", query(on_gpu).rejected);
  });
}

TEST(PathQuery, BadArgumentsAreRefused) {
  run({}, [](Rank& self) {
    const Payload payload(64);
    wpl_path_info info{};
    const auto query = [&](const void* data, int dest, const wpl_op_options* options = nullptr) {
      return wpl_path_query(self.handle(), data, 64, dest, options, &info);
    };
    expect_invalid(query(payload.data(), 0), {"struct_bytes"});
    info.struct_bytes = sizeof info;
    expect_invalid(query(nullptr, 0), {"NULL"});
    expect_invalid(query(payload.data(), 2), {"no rank 2"});
    expect_invalid(query(payload.data(), kAnySource), {"destination"});
    expect_invalid(query(payload.data(), 0, With().protocol(Protocol::kInline)), {"at most 48"});
    expect_invalid(wpl_path_query(nullptr, nullptr, 0, 0, nullptr, &info), {"comm"});
    expect_invalid(wpl_path_query(self.handle(), nullptr, 0, 0, nullptr, nullptr), {"info"});
    info.receiver = 3;
    expect_invalid(query(payload.data(), 0), {"receiver"});
    info.receiver = WPL_RECEIVER_ALIKE;
    self.comm().abort();
    expect_status(query(payload.data(), 0), WPL_ERR_ABORTED);
  });
}

/// Runs `body` with rank 0 strict, and then with rank 1.
void with_either_strict(Job job, const std::function<void(Rank&, int strict_rank)>& body) {
  job.connected = false;
  run(job, [&](Rank& self) {
    for (const int strict_rank : {0, 1}) {
      const Step step(self, fmt::format("rank {} is strict", strict_rank));
      self.reconnect(fmt::format("{}; strict = {}", job.settings, self.rank() == strict_rank));
      body(self, strict_rank);
      self.comm().barrier();
      self.comm().send(Payload::of(9, 8), self.peer());
      expect_arrival(self, self.peer(), 0, 9, 8);
    }
  });
}

/// Rank 0's send starts, and then it and rank 1's receive fail alike.
void expect_both_refused(Rank& self, Payload& payload, const char* reason, Where where = {}) {
  wpl_request* request = self.rank() == 0 ? isend(self, payload, 1, 0) : irecv(self, payload, 0, 0);
  expect_status(await(request), WPL_ERR_UNSUPPORTED, {"WARPLINE_STRICT", reason}, where);
}

TEST(Strict, WhatTheSenderKnowsFailsItsCallOrElseBothOperations) {
  with_either_strict({.gpu = Gpu::kDouble, .transport = "auto"}, [](Rank& self, int strict_rank) {
    for (const std::size_t bytes : {std::size_t{8}, kMiB}) {
      Payload payload(bytes, Kind::kDoublePrivate);
      if (strict_rank == 1) {
        expect_both_refused(self, payload, "not cuda_ipc/direct");
      } else if (self.rank() == 0) {
        wpl_request* request = nullptr;
        expect_status(wpl_isend(self.handle(), payload.data(), bytes, 1, 0, nullptr, &request),
                      WPL_ERR_UNSUPPORTED, {"rank 0's WARPLINE_STRICT", "not cuda_ipc/direct"});
        EXPECT_TRUE(self.comm().query_path(payload, 1).is_fallback);
      }
    }
    expect_usable(self);
  });
}

TEST(Strict, ACollectiveFailsOnEveryRankThatItConcerns) {
  with_either_strict({.gpu = Gpu::kDouble, .transport = "auto"}, [](Rank& self, int) {
    // With a buffer in host memory it goes by messages. The workspaces would need no fallback.
    const Payload mine(64, self.rank() == 0 ? Kind::kDoublePrivate : Kind::kHost);
    const Payload all(128, Kind::kDouble);
    expect_refusal([&] { self.comm().run(warpline::allgather(mine, all)); }, WPL_ERR_UNSUPPORTED,
                   {"WARPLINE_STRICT"});
  });
}

TEST(Strict, AFailedMappingFailsBoth) {
  with_either_strict({.gpu = Gpu::kDouble, .transport = "auto"}, [](Rank& self, int) {
    TestAccelerator::current().refuse_open(true);
    Payload payload(kMiB, Kind::kDouble);
    expect_both_refused(self, payload, "refuses to open");
    expect_usable(self);
  });
}

TEST(Strict, ADeadSenderIsLostAndNotRefused) {
  run({.transport = "auto", .settings = "strict = on; single_copy = on", .victims = {1}},
      [](Rank& self) {
        Payload payload(kMiB);
        if (self.rank() == 1) {
          std::ignore = isend(self, payload, 0, 0);
          self.await_signal(0);
          die();
        }
        self.comm().probe(1, 0);
        self.signal(1);
        self.await_death(1);
        expect_status(recv(self, payload, 1, 0), WPL_ERR_PEER_LOST);
      });
}

TEST(Strict, WithoutItEachCauseIsLoggedOnce) {
  const Job job{
      .gpu = Gpu::kDouble, .transport = "auto", .settings = "log = warn", .may_print = true};
  const std::string log = run(job, [](Rank& self) {
    TestAccelerator::current().refuse_open(true);
    for (const Kind kind :
         {Kind::kDouble, Kind::kDoublePrivate, Kind::kDouble, Kind::kDoublePrivate}) {
      Payload payload(kMiB, kind);
      expect_ok(self.rank() == 0 ? send(self, payload, 1, 0) : recv(self, payload, 0, 0));
    }
  });
  EXPECT_EQ(std::count(log.begin(), log.end(), '\n'), 2) << log;
}

#ifdef WARPLINE_HAS_VERBS

Job job_on(const NicFeatures& features, const std::string& settings = {}) {
  return {.layout = Layout::kThreads,
          .gpu = Gpu::kDouble,
          .nic = &features,
          .transport = "verbs",
          .settings = settings};
}

TEST(Strict, AFailedTransferFailsBoth) {
  const NicFeatures features;
  for (const char* settings : {"rendezvous = get", "rendezvous = put"}) {
    with_either_strict(job_on(features, settings), [](Rank& self, int) {
      if (self.rank() == 0) {
        TestNic::current().fail_next_transfer(IBV_WC_REM_ACCESS_ERR);
      }
      Payload payload(kMiB);
      expect_both_refused(self, payload, "a transfer on test_nic0");
      expect_usable(self);
    });
  }
}

TEST(Strict, GpuMemoryThatANicRefusesIsRefusedEveryTime) {
  const NicFeatures features{.dma_buf = false};
  with_either_strict(job_on(features, "rendezvous = auto"), [](Rank& self, int strict_rank) {
    Payload on_gpu(3 * kMiB, Kind::kDouble);
    Payload on_host(3 * kMiB);
    for (int round = 0; round < 2; ++round) {
      EXPECT_TRUE(self.comm().query_path(on_gpu, self.peer()).is_fallback);
      expect_both_refused(self, self.rank() == 0 ? on_host : on_gpu, "nvidia_peermem");
      if (self.rank() == strict_rank) {
        expect_status(send(self, on_gpu, self.peer(), 1), WPL_ERR_UNSUPPORTED, {"nvidia_peermem"});
      }
    }
  });
}

TEST(Strict, TcpBesideANicFailsTheCommOnEveryRank) {
  const NicFeatures features;
  const Job job{
      .layout = Layout::kThreads, .nic = &features, .transport = "tcp, verbs", .connected = false};
  run(job, [](Rank& self) {
    const std::string uneven = self.rank() == 1 ? "nic = absent" : "";
    const Payload word(8);
    const auto query = [&] { return self.comm().query_path(word, self.peer()); };
    self.reconnect(uneven);
    EXPECT_TRUE(query().is_fallback);
    EXPECT_PRED_FORMAT2(IsSubstring, "WARPLINE_NIC=absent", query().rejected);
    for (const char* no_fallback : {"nic = absent", "transport = tcp"}) {
      self.reconnect(fmt::format("strict = on; {}", no_fallback));
      EXPECT_FALSE(query().is_fallback);
    }
    for (const int strict_rank : {0, 1}) {
      try {
        self.reconnect(fmt::format("strict = {}; {}", self.rank() == strict_rank, uneven));
        ADD_FAILURE() << "the comm was made";
      } catch (const warpline::Error& error) {
        expect_status(error.status(), WPL_ERR_UNSUPPORTED, {"WARPLINE_STRICT", "TCP, not RDMA"});
      }
    }
  });
}

#endif

}  // namespace
}  // namespace suite
