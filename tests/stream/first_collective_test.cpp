// A comm's first collective on a stream, which waits for the workspaces to be mapped, and its first
// in the body of a conditional node, after which collectives take turns.
#include <thread>

#include "stream/workspace_stage.hpp"

namespace suite {
namespace {

class StreamFirstCollective : public WorkspaceStageTest {
 protected:
  static void expect_failure(Stage& stage, wpl_status status, Words words, Where where = {}) {
    stage.finish();
    expect_status(wpl_port_status(stage.comm.handle(), WPL_PORT_CLEAR), status, words, where);
  }

  /// Runs collectives until one has not needed the proxy. The job's deadline bounds it.
  static void expect_change_over(Stage& stage, Trial& trial) {
    for (bool needed_proxy = true; needed_proxy;) {
      const std::uint64_t before = commands(stage);
      trial.reset();
      stage.self.sync();
      stage.stream.run(trial.collective());
      finish_and_check(stage, trial);
      needed_proxy = commands(stage) != before;
    }
  }
};
SUITE_ON_WORKSPACE_STAGES(StreamFirstCollective);

// Each rank enqueues only after the call of the one before has returned.
TEST_P(StreamFirstCollective, UsesTheWorkspacesAndItsCallWaitsForNoPeer) {
  for (const auto& [ranks, count] : {std::pair(2, 2U), {3, 20'000U}, {2, 600'000U}}) {
    among(ranks, [count = count](Stage& stage) {
      const int rank = stage.self.rank();
      const Trial trial({.count = count, .memory = stage.gpu}, rank, stage.self.size());
      stage.self.sync();
      if (rank != 0) {
        stage.self.await_signal(rank - 1);
        std::this_thread::sleep_for(rank == 1 ? 150ms : 0ms);
      }
      stage.stream.run(trial.collective());
      stage.self.signal((rank + 1) % stage.self.size());
      finish_and_check(stage, trial);
      EXPECT_EQ(commands(stage), 0U);
    });
  }
}

// Rank 0 replays before rank 1 has begun to capture.
TEST_P(StreamFirstCollective, UsesThemWhenItIsCaptured) {
  among(2, [](Stage& stage) {
    Trial first({.count = 20'000, .memory = stage.gpu}, stage.self.rank(), 2);
    Trial second({.count = 3, .memory = stage.gpu}, stage.self.rank(), 2);
    stage.self.sync();
    if (!stage.is_first()) {
      stage.self.await_signal(0);
    }
    const AppStream::Graph replay = stage.app_stream.capture([&] {
      stage.stream.run(first.collective());
      stage.stream.run(second.collective());
    });
    for (int turn = 0; turn < 3; ++turn) {
      replay();
      stage.self.signal(stage.peer);
      finish_and_check(stage, first);
      second.check();
      first.reset();
      second.reset();
      stage.self.sync();
    }
    EXPECT_EQ(commands(stage), 0U);
  });
}

TEST_P(StreamFirstCollective, EndsWhileTheDriverThatWouldMapIsBlocked) {
  if (GetParam().layout == Layout::kThreads) {
    GTEST_SKIP() << "a rank frees memory while its stream waits";
  }
  among(2, [](Stage& stage) {
    Trial trial({.count = 20'000, .memory = stage.gpu}, stage.self.rank(), 2);
    if (!stage.is_first()) {
      stage.self.await_signal(0);
      std::this_thread::sleep_for(20ms);
    }
    stage.stream.run(trial.collective());
    if (stage.is_first()) {
      stage.self.signal(1);
      stage.app_stream.risk(AppStream::Hazard::kFree);
    }
    finish_and_check(stage, trial);
    expect_change_over(stage, trial);
  });
}

TEST_P(StreamFirstCollective, GoesThroughTheProxyIfMappingIsSlow) {
  if (!has_a_double_for_each_rank()) {
    GTEST_SKIP() << "needs a test accelerator for each rank";
  }
  Job job = GetParam().job();
  job.gpus = "slow";
  among(job, [](Stage& stage) {
    Trial trial({.count = 20'000, .memory = stage.gpu}, stage.self.rank(), 2);
    stage.stream.run(trial.collective());
    finish_and_check(stage, trial);
    EXPECT_EQ(commands(stage), 1U);
    expect_change_over(stage, trial);
  });
}

// Rank 1 hears of rank 0's failure without rank 2, and neither waits for its own timeout.
TEST_P(StreamFirstCollective, ThatTimesOutFailsOnRanksThatComeLater) {
  among(3, [](Stage& stage) {
    Trial trial({.count = 20'000, .memory = stage.gpu}, stage.self.rank(), 3);
    stage.self.sync();
    for (int turn = 0; turn < 3; ++turn) {
      if (turn == stage.self.rank()) {
        stage.stream.run(trial.collective(), {.timeout = turn == 0 ? 30ms : 10s});
        expect_failure(stage, WPL_ERR_TIMEOUT, {"timed out after 30 ms", "rank 1 has not started"});
      }
      stage.self.sync();
    }
    expect_change_over(stage, trial);
  });
}

TEST_P(StreamFirstCollective, ThatIsRefusedOnOneRankFailsOnAll) {
  among(2, [](Stage& stage) {
    Trial trial({.count = 20'000, .memory = stage.gpu}, stage.self.rank(), 2);
    stage.self.sync();
    if (stage.is_first()) {
      wpl_collective refused = trial.collective();
      refused.op = 99;
      expect_invalid(
          wpl_collective_enqueue(stage.comm.handle(), &refused, stage.app_stream.handle()), {"99"});
      stage.finish_well();
    }
    stage.self.sync();
    if (!stage.is_first()) {
      stage.stream.run(trial.collective());
      expect_failure(stage, WPL_ERR_INVALID, {"no reduction 99"});
    }
    stage.self.sync();
    expect_change_over(stage, trial);
  });
}

TEST_P(StreamFirstCollective, EndsWhenTheCommIsAborted) {
  among(3, [](Stage& stage) {
    const Trial trial({.count = 20'000, .memory = stage.gpu}, stage.self.rank(), 3);
    stage.self.sync();
    if (stage.self.rank() != 2) {
      stage.stream.run(trial.collective());
    }
    stage.self.sync();
    if (stage.is_first()) {
      stage.comm.abort();
    }
    if (stage.self.rank() != 2) {
      expect_failure(stage, stage.is_first() ? WPL_ERR_ABORTED : WPL_ERR_PEER_LOST, {"allreduce"});
    }
    stage.self.sync();
  });
}

// Rank 0's first collective is still waiting when its second starts.
TEST_P(StreamFirstCollective, OfAConditionalNodeOverlapsNoneFromBeforeIt) {
  if (GetParam().gpu != Gpu::kDouble) {
    GTEST_SKIP() << "needs the test accelerator's conditional nodes";
  }
  among(2, [](Stage& stage) {
    const std::unique_ptr<AppStream> other = AppStream::make(GetParam().layout);
    const int rank = stage.self.rank();
    std::array<Trial, 3> ordinary{Trial({.count = 5, .memory = stage.gpu}, rank, 2),
                                  Trial({.count = 20'000, .memory = stage.gpu}, rank, 2),
                                  Trial({.count = 600'000, .memory = stage.gpu}, rank, 2)};
    Trial conditional({.count = 3000, .memory = stage.gpu}, rank, 2);
    std::vector<AppStream::Graph> graphs;
    graphs.reserve(ordinary.size());
    for (const Trial& trial : ordinary) {
      graphs.push_back(stage.app_stream.capture([&] { stage.stream.run(trial.collective()); }));
    }
    const AppStream::Graph body = other->capture([&] {
      TestAccelerator::current().streams().make_conditional_body(other->handle());
      warpline::Stream(stage.comm, other->handle()).run(conditional.collective());
    });
    for (std::size_t i = 0; i < 2 * ordinary.size(); ++i) {
      const Step step(stage.self, fmt::format("round {}", i));
      for (int turn = 0; turn < 2; ++turn) {
        for (std::size_t place = 0; turn == rank && place < 2; ++place) {
          place == i % 2 ? body() : graphs[i / 2]();
          std::this_thread::sleep_for(50ms);
        }
        stage.self.sync();
      }
      other->synchronize();
      finish_and_check(stage, conditional);
      ordinary[i / 2].check();
      ordinary[i / 2].reset();
      conditional.reset();
      stage.self.sync();
    }
  });
}

}  // namespace
}  // namespace suite
