// Collectives that the host starts on GPU memory, which use the kernels of those on streams.
#include <random>
#include <thread>

#include "stream/workspace_stage.hpp"

namespace suite {
namespace {

constexpr const char* kByWorkspace = "collective/workspace";

class CollectiveKernels : public WorkspaceStageTest {
 protected:
  /// Runs collectives until one has gone by workspace. Returns false if none will.
  static bool warm_up(Stage& stage) {
    const Case small{.count = 2, .memory = stage.gpu};
    try_out(stage.self, small);
    std::this_thread::sleep_for(50ms);  // Then every rank knows whether its GPU is time-sliced.
    wpl::NonBlockingAccelerator& gpu = *inner_comm(stage).context().accelerator();
    if (gpu.is_time_sliced(gpu.current_device())) {
      EXPECT_EQ(try_out(stage.self, small), "collective/direct");
      return false;
    }
    while (try_out(stage.self, small) != kByWorkspace) {
      std::this_thread::sleep_for(2ms);
    }
    return true;
  }

  static void once_warm(int ranks, const Play& play) {
    among(ranks, [&](Stage& stage) {
      if (warm_up(stage)) {
        play(stage);
      }
    });
  }

  /// Runs it with a blocking call, and checks it. Returns how many messages this rank sent for it.
  static std::uint64_t run_blocking(Stage& stage, const Case& what) {
    const Step step(stage.self, what.name());
    const auto sends = [&] {
      std::uint64_t count = 0;
      const wpl::Comm::Lock comm_lock(inner_comm(stage));
      for (const wpl_counter& each : inner_comm(stage).counters()) {
        count += each.sends;
      }
      return count;
    };
    const Trial trial(what, stage.self.rank(), stage.self.size());
    stage.self.sync();
    const std::uint64_t before = sends();
    stage.comm.run(trial.collective());
    trial.check();
    return sends() - before;
  }

  /// The last rank sends its argument check, and then does nothing until `others` has returned on
  /// every other rank. Returns that rank's request.
  static Request with_one_rank_stalled(Stage& stage, const Trial& trial,
                                       const std::function<void()>& others) {
    stage.self.sync();
    if (stage.self.rank() != stage.self.size() - 1) {
      stage.self.sync();
      others();
      stage.self.sync();
      return {};
    }
    Request request = stage.comm.start(trial.collective());
    const wpl::Comm::Lock comm_lock(inner_comm(stage));
    stage.self.sync();
    stage.self.sync();
    return request;
  }
};
SUITE_ON_WORKSPACE_STAGES(CollectiveKernels);

TEST_P(CollectiveKernels, RunEveryKindAndOpenNoPort) {
  for (const int ranks : {2, 3}) {
    once_warm(ranks, [&](Stage& stage) {
      const std::uint64_t lapping = stage.gpu == Kind::kCuda ? 5'000'003 : 300'003;
      int turn = ranks;
      for (const wpl_collective_kind kind : std::span(kKindsWithData).first(8)) {
        for (const std::uint64_t count : {3UL, 9'001UL, lapping / ranks}) {
          const Case each{.kind = kind,
                          .count = count,
                          .root = ++turn / 5,
                          .memory = stage.gpu,
                          .in_place = (turn / 2 + stage.self.rank()) % 2 == 0};
          if (turn % 2 == 0) {
            EXPECT_EQ(try_out(stage.self, each), kByWorkspace);
          } else {
            EXPECT_EQ(run_blocking(stage, each), 0U);
          }
        }
      }
      EXPECT_EQ(wpl::Port::if_open(inner_comm(stage)), nullptr);
    });
  }
}

TEST_P(CollectiveKernels, GoByMessagesWhileTheWorkspacesAreNotMapped) {
  if (!has_a_double_for_each_rank()) {
    GTEST_SKIP() << "needs a test accelerator for each rank";
  }
  among(3, [](Stage& stage) {
    TestAccelerator::current().refuse_open(stage.is_first());
    for (const std::uint64_t count : {2, 20'000}) {
      EXPECT_EQ(try_out(stage.self, {.count = count, .memory = stage.gpu}), "collective/direct");
    }
  });
  Job job = GetParam().job();
  job.gpus = "slow";
  among(job, [](Stage& stage) {
    stage.comm.open_port();  // The mapping is then left to another thread, and not waited for.
    const Case small{.count = 2, .memory = stage.gpu};
    EXPECT_EQ(try_out(stage.self, small), "collective/direct");
    while (try_out(stage.self, small) != kByWorkspace) {
    }
  });
}

TEST_P(CollectiveKernels, RunTheFirstOfAComm) {
  if (GetParam().gpu == Gpu::kCuda) {
    GTEST_SKIP() << "needs a GPU that is known not to be time-sliced";
  }
  among(3, [](Stage& stage) {
    EXPECT_EQ(try_out(stage.self, {.count = 2, .memory = stage.gpu}), kByWorkspace);
  });
}

// The two ways use the same memory of the workspace, and the longest takes several stages.
TEST_P(CollectiveKernels, TakeTurnsWithThoseThatHaveARankInHostMemory) {
  once_warm(3, [](Stage& stage) {
    const Kind mixed = stage.self.rank() == 1 ? Kind::kHost : stage.gpu;
    for (const std::uint64_t count : {2, 400'001}) {
      for (const wpl_collective_kind kind : {WPL_COLLECTIVE_ALLREDUCE, WPL_COLLECTIVE_ALLTOALL}) {
        Case each{.kind = kind, .count = count, .memory = mixed, .in_place = true};
        EXPECT_NE(run_blocking(stage, each), 0U);
        each.memory = stage.gpu;
        EXPECT_EQ(run_blocking(stage, each), 0U);
      }
    }
  });
}

TEST_P(CollectiveKernels, RunWhileAStreamWaitsAndGiveItsBits) {
  once_warm(3, [](Stage& stage) {
    constexpr std::size_t kCount = 20'001;
    using Values = std::array<float, kCount + 3>;
    OnGpu<Values> values(stage.gpu, 3);
    Values mine{};
    std::mt19937 random(stage.self.rank());
    std::ranges::generate(mine, [&] { return std::lognormal_distribution<float>(0, 4)(random); });
    values.set(mine);
    stage.comm.open_port();
    for (const std::size_t count : {9UL, kCount}) {
      const auto sum = [&](std::size_t place) {
        return warpline::allreduce(std::span(values.at(0)->data(), count),
                                   std::span(values.at(place)->data(), count));
      };
      stage.self.sync();
      if (stage.is_first()) {
        stage.stream.run(sum(1));
      }
      EXPECT_STREQ(stage.comm.start(sum(2)).wait().path, kByWorkspace);
      if (!stage.is_first()) {
        stage.stream.run(sum(1));
      }
      stage.finish_well();
      stage.self.sync();
      EXPECT_EQ(std::memcmp(values.get(1).data(), values.get(2).data(), 4 * count), 0);
    }
  });
}

// Rank 0's free returns only once its kernel has stopped waiting for rank 1's.
TEST_P(CollectiveKernels, MakeWayForAFreeThatAPeersLaunchFollows) {
  once_warm(2, [](Stage& stage) {
    const Trial trial({.count = 20'000, .memory = stage.gpu, .in_place = true}, stage.self.rank(),
                      2);
    Request first;
    Request last = with_one_rank_stalled(stage, trial, [&] {
      first = stage.comm.start(trial.collective());
      stage.self.progress_for(20ms);
      stage.app_stream.risk(AppStream::Hazard::kFree);
    });
    EXPECT_STREQ((stage.is_first() ? first : last).wait().path, "collective/direct");
    trial.check();
    EXPECT_EQ(run_blocking(stage, {.count = 2, .memory = stage.gpu}), 0U);
  });
}

TEST_P(CollectiveKernels, StopAtATimeoutAndWorkAgain) {
  once_warm(3, [](Stage& stage) {
    for (const std::uint64_t count : {2, 20'000, 600'000}) {
      const Case good{.count = count, .memory = stage.gpu};
      const Trial trial(good, stage.self.rank(), 3);
      Request last = with_one_rank_stalled(stage, trial, [&] {
        wpl_collective hasty = trial.collective();
        hasty.timeout_us = stage.is_first() ? 30'000 : 0;
        expect_status(wpl_collective_run(stage.comm.handle(), &hasty), WPL_ERR_TIMEOUT,
                      {"timed out after 30 ms"});
      });
      if (stage.self.rank() == 2) {
        expect_refusal([&] { last.wait(); }, WPL_ERR_TIMEOUT, {"rank 0 gave it up"});
      }
      EXPECT_EQ(run_blocking(stage, good), 0U);
      EXPECT_EQ(run_blocking(stage, good), 0U);
    }
  });
}

// Only the first block of rank 1's kernel runs, so rank 0's waits in the middle of its work.
TEST_P(CollectiveKernels, StopInTheMiddleAndThenLeaveTheBuffersAlone) {
  if (!has_a_double_for_each_rank()) {
    GTEST_SKIP() << "needs a test accelerator for each rank";
  }
  for (const wpl_status how : {WPL_ERR_CANCELLED, WPL_ERR_ABORTED}) {
    once_warm(2, [&](Stage& stage) {
      const Case good{.count = 20'000, .memory = stage.gpu};
      std::optional<Trial> trial(std::in_place, good, stage.self.rank(), 2);
      TestStreams& streams = TestAccelerator::current().streams();
      streams.hold_later_blocks(!stage.is_first());
      stage.self.sync();
      Request request = stage.comm.start(trial->collective());
      expect_refusal([&] { request.wait(200ms); }, WPL_ERR_TIMEOUT, {"its kernel waits"});
      stage.self.sync();
      if (stage.is_first()) {
        if (how == WPL_ERR_ABORTED) {
          stage.comm.abort();
          expect_refusal([&] { request.wait(); }, how, {"aborted"});
        } else {
          EXPECT_TRUE(request.cancel());
        }
        trial.reset();  // The test accelerator reports any later use of the buffers.
      }
      stage.self.sync();
      if (!stage.is_first()) {
        expect_refusal([&] { request.wait(20ms); }, WPL_ERR_TIMEOUT, {"waits for the GPU"});
        streams.hold_later_blocks(false);
        expect_refusal([&] { request.wait(); }, how == WPL_ERR_ABORTED ? WPL_ERR_PEER_LOST : how,
                       {"rank 0"});
      }
      if (how == WPL_ERR_CANCELLED) {
        EXPECT_EQ(run_blocking(stage, good), 0U);
      }
    });
  }
}

TEST_P(CollectiveKernels, StopWhenAPeerIsKilled) {
  if (!has_a_double_for_each_rank()) {
    GTEST_SKIP() << "needs a test accelerator for each rank";
  }
  Job job = GetParam().job();
  job.victims = {1};
  job.connected = true;
  run(job, [](Rank& self) {
    const Case good{.count = 20'000, .memory = Kind::kDouble};
    while (try_out(self, good) != kByWorkspace) {
    }
    const Trial trial(good, self.rank(), 2);
    TestAccelerator::current().streams().hold_later_blocks(self.rank() == 1);
    Request request = self.comm().start(trial.collective());
    expect_refusal([&] { request.wait(200ms); }, WPL_ERR_TIMEOUT, {"its kernel waits"});
    self.sync();
    if (self.rank() == 1) {
      die();
    }
    expect_refusal([&] { request.wait(); }, WPL_ERR_PEER_LOST, {"rank 1"});
  });
}

// Nobody stops rank 0's kernel, since it holds its comm's lock as a thread in the driver might.
TEST_P(CollectiveKernels, ThatNoCallerAwaitsEndAtTheCommsTimeout) {
  if (!has_a_double_for_each_rank()) {
    GTEST_SKIP() << "needs a test accelerator for each rank";
  }
  run(GetParam().job(), [](Rank& self) {
    self.reconnect("timeout = 600 ms");
    const Case good{.count = 20'000, .memory = Kind::kDouble, .in_place = true};
    while (try_out(self, good) != kByWorkspace) {
    }
    const Trial trial(good, self.rank(), 2);
    TestStreams& streams = TestAccelerator::current().streams();
    streams.hold_later_blocks(self.rank() == 1);
    Request request = self.comm().start(trial.collective());
    expect_refusal([&] { request.wait(200ms); }, WPL_ERR_TIMEOUT, {"its kernel waits"});
    if (self.rank() == 0) {
      const wpl::Comm::Lock comm_lock(*reinterpret_cast<wpl::Comm*>(self.handle()));
      streams.synchronize_in_driver();
    }
    self.sync();
    streams.hold_later_blocks(false);
    if (self.rank() == 0) {
      expect_refusal([&] { request.wait(10s); }, WPL_ERR_TIMEOUT, {"rank 1 has stalled"});
    }
  });
}

TEST_P(CollectiveKernels, LeaveARankUnder64MiBOfGpuMemory) {
  if (!has_a_double_for_each_rank()) {
    GTEST_SKIP() << "needs a test accelerator for each rank";
  }
  for (const int ranks : {2, 8}) {
    once_warm(ranks, [&](Stage& stage) {
      const int rank = stage.self.rank();
      {
        const Kind mixed = rank == 1 ? Kind::kHost : stage.gpu;
        for (const Kind memory : {stage.gpu, mixed}) {
          const Trial trial({.count = 5000, .memory = memory}, rank, ranks);
          stage.stream.run(trial.collective());
          finish_and_check(stage, trial);
          stage.comm.run(trial.collective());
          stage.self.sync();
        }
        Payload out = Payload::of(1, 8, stage.gpu);
        Payload in(8, stage.gpu);
        // It ends when every rank has mapped each peer's two workspaces and its FIFO.
        for (std::vector<std::size_t> mappings{0}; std::ranges::min(mappings) < 3U * (ranks - 1);) {
          for (int distance = 1; distance < ranks; ++distance) {
            stage.stream.send(out, (rank + distance) % ranks, 0);
            stage.stream.recv(in, (rank + ranks - distance) % ranks, 0);
          }
          stage.finish_well();
          const std::size_t mine = TestAccelerator::current().counts().mappings;
          mappings.resize(ranks);
          stage.self.gather(&mine, mappings.data(), sizeof mine);
        }
      }
      const std::size_t for_results = 2 * kMiB;
      const std::size_t held = TestAccelerator::current().allocated_bytes() - for_results;
      EXPECT_GT(held, 32 * kMiB);
      EXPECT_LT(held, 64 * kMiB);
    });
  }
}

}  // namespace
}  // namespace suite
