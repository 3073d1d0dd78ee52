// Collectives on streams among ranks that map each other's workspace, and their way back to the
// port.
#include <deque>
#include <random>
#include <thread>

#include "stream/mapped_collectives.hpp"

namespace suite {
namespace {

class StreamMappedCollectives : public MappedCollectivesTest {};
INSTANTIATE_TEST_SUITE_P(, StreamMappedCollectives,
                         testing::ValuesIn(kStagePlatforms.begin(), kStagePlatforms.begin() + 3),
                         testing::PrintToStringParamName());

TEST_P(StreamMappedCollectives, OfEveryKindNeedNoHost) {
  for (const int ranks : {2, 3, 5, 8}) {
    among(ranks, [&](Stage& stage) {
      // They cover LL with one block and with several, one chunk for each block, and several laps.
      const std::uint64_t lapping = stage.gpu == Kind::kCuda ? 5'000'003 : 300'003;
      const std::uint64_t medium = stage.gpu == Kind::kCuda ? 70'001 : 9'001;
      std::vector<Case> cases;
      for (const wpl_collective_kind kind : std::span(kKindsWithData).first(8)) {
        for (const std::uint64_t count : {0UL, 3UL, 1'003UL, 9'001UL, medium, lapping / ranks}) {
          const int turn = static_cast<int>(cases.size()) + ranks;
          const bool is_long = count > medium;
          if (is_long && is_slow() && kind != WPL_COLLECTIVE_ALLREDUCE && turn % 4 != ranks % 4) {
            continue;
          }
          cases.push_back(
              {.kind = kind,
               .count = count,
               .type = static_cast<wpl_type>(is_long ? +WPL_TYPE_FLOAT32 : 1 + turn * 7 % 10),
               .reduction = static_cast<wpl_reduction>(is_long ? 0 : turn / 3 % 5),
               .root = turn / 5,
               .memory = stage.gpu,
               .in_place = (turn + stage.self.rank()) % 2 == 0,
               .misalignment = turn % 3 == 0 && !is_long ? 1UL : 0UL});
        }
      }
      EXPECT_EQ(run_all(stage, cases), 0U);
    });
  }
}

TEST_P(StreamMappedCollectives, ReduceEveryTypeEveryWay) {
  among(3, [](Stage& stage) {
    std::vector<Case> cases;
    for (const auto& [type, reduction] : every_reduction()) {
      cases.push_back({.count = 75, .type = type, .reduction = reduction, .memory = stage.gpu});
    }
    for (const wpl_collective_kind kind :
         {WPL_COLLECTIVE_ALLREDUCE, WPL_COLLECTIVE_REDUCE, WPL_COLLECTIVE_REDUCE_SCATTER}) {
      cases.push_back({.kind = kind,
                       .count = 300'001,
                       .type = WPL_TYPE_FLOAT32,
                       .reduction = WPL_REDUCTION_PREMULTIPLIED_SUM,
                       .memory = stage.gpu,
                       .in_place = stage.is_first(),
                       .factor_memory = stage.is_first() ? Kind::kHost : stage.gpu});
    }
    for (const wpl_type type : {WPL_TYPE_FLOAT16, WPL_TYPE_BFLOAT16, WPL_TYPE_INT32,
                                WPL_TYPE_FLOAT8_E4M3, WPL_TYPE_COMPLEX64, WPL_TYPE_COMPLEX128}) {
      // These are long enough for the chunked algorithms.
      cases.push_back({.count = 140'001,
                       .type = type,
                       .reduction = WPL_REDUCTION_AVERAGE,
                       .memory = stage.gpu});
    }
    EXPECT_EQ(run_all(stage, cases), 0U);
  });
}

TEST_P(StreamMappedCollectives, GiveTheSameBitsAsThePort) {
  among(5, [](Stage& stage) {
    constexpr std::size_t kCount = 20'001;
    using Values = std::array<float, kCount + 3>;
    OnGpu<Values> values(stage.gpu, 7);
    Values mine{};
    std::mt19937 random(stage.self.rank());
    std::ranges::generate(mine, [&] { return std::lognormal_distribution<float>(0, 4)(random); });
    values.set(mine);
    const std::array counts{9UL, 1'001UL, kCount};
    const auto sum = [&](std::size_t which, std::size_t place) {
      return warpline::allreduce(std::span(values.at(0)->data(), counts.at(which)),
                                 std::span(values.at(place)->data(), counts.at(which)));
    };
    stage.self.sync();
    const std::uint64_t before = commands(stage);
    for (std::size_t which = 0; which < counts.size(); ++which) {
      stage.stream.run(sum(which, 1 + which));
    }
    stage.finish_well();
    EXPECT_EQ(commands(stage), before);
    stage.self.sync();
    stage.self.reconnect("transport = shm");  // The host's are then done as the port's are.
    for (std::size_t which = 0; which < counts.size(); ++which) {
      stage.self.comm().run(sum(which, 4));
      stage.self.sync();
      const Values by_workspace = values.get(1 + which);
      EXPECT_EQ(std::memcmp(by_workspace.data(), values.get(4).data(), 4 * counts.at(which)), 0);
      stage.self.sync();
    }
  });
}

TEST_P(StreamMappedCollectives, TakeTurnsWithThoseThatNeedThePort) {
  among(3, [](Stage& stage) {
    const Case plain{.count = 20'000, .memory = stage.gpu};
    const Case tiny{.count = 2, .type = WPL_TYPE_FLOAT32, .memory = stage.gpu};
    const Case mixed{.count = 20'000, .memory = stage.self.rank() == 1 ? Kind::kHost : stage.gpu};
    const Case listed{.kind = WPL_COLLECTIVE_ALLTOALLV, .count = 50, .memory = stage.gpu};
    EXPECT_EQ(run_all(stage, {plain, mixed, tiny, tiny, listed, listed, plain, mixed, tiny}), 4U);
  });
}

TEST_P(StreamMappedCollectives, StartInAGraphThatWasCapturedBeforeThem) {
  among(
      2,
      [](Stage& stage) {
        Trial trial({.count = 20'000, .memory = stage.gpu}, stage.self.rank(), 2);
        const AppStream::Graph replay =
            stage.app_stream.capture([&] { stage.stream.run(trial.collective()); });
        bool is_mapped = false;
        for (int tries = 0; tries < 1000 && !is_mapped; ++tries) {
          const std::uint64_t before = commands(stage);
          trial.reset();
          stage.self.sync();
          replay();
          stage.finish_well();
          stage.self.sync();
          trial.check();
          is_mapped = commands(stage) == before;
        }
        EXPECT_TRUE(is_mapped);
      },
      false);
}

TEST_P(StreamMappedCollectives, DoNotOverlapWhereGraphsAreNotOrdered) {
  run(GetParam().job(), [](Rank& self) {
    const std::array streams{AppStream::make(GetParam().layout),
                             AppStream::make(GetParam().layout)};
    play_on(transports(nullptr).front(), self, *streams[0], "graph_order = off", [&](Stage& stage) {
      await_mapping(stage);
      std::deque<Trial> trials;
      std::vector<AppStream::Graph> graphs;
      for (const std::unique_ptr<AppStream>& stream : streams) {
        const Case each{.count = 3000 + trials.size(), .memory = stage.gpu};
        const Trial& trial = trials.emplace_back(each, self.rank(), 2);
        graphs.push_back(stream->capture(
            [&] { warpline::Stream(stage.comm, stream->handle()).run(trial.collective()); }));
      }
      // Rank 0's first collective is still waiting when its second starts.
      for (int turn = 0; turn < 2; ++turn) {
        for (std::size_t i = 0; turn == self.rank() && i < graphs.size(); ++i) {
          graphs[i]();
          std::this_thread::sleep_for(100ms);
        }
        self.sync();
      }
      streams[1]->synchronize();
      stage.finish_well();
      self.sync();
      trials[0].check();
      trials[1].check();
    });
  });
}

TEST_P(StreamMappedCollectives, WithoutAWorkspaceAreRefusedIfAnotherRankIsStrict) {
  if (GetParam().gpu != Gpu::kDouble || GetParam().layout != Layout::kProcesses) {
    GTEST_SKIP() << "needs a GPU that refuses to allocate for one rank";
  }
  const Job job = GetParam().job();
  run(job, [&](Rank& self) {
    const std::unique_ptr<AppStream> app_stream = AppStream::make(job.layout);
    const char* const settings = self.rank() == 0 ? "strict = on" : "";
    play_on(transports(nullptr).front(), self, *app_stream, settings, [](Stage& stage) {
      TestAccelerator::current().refuse_allocation(!stage.is_first());
      stage.stream.run(warpline::barrier());
      expect_failure(stage, WPL_ERR_UNSUPPORTED, {"rank 0's WARPLINE_STRICT", "workspace"});
    });
  });
}

TEST_P(StreamMappedCollectives, FailAsOthersDoAndKeepTheirOrder) {
  among(3, [](Stage& stage) {
    const int rank = stage.self.rank();
    for (const std::uint64_t count : {5, 50'000}) {
      const Case good{.count = count, .memory = stage.gpu};
      const Trial odd({.count = count * (rank == 2 ? 2 : 1), .memory = stage.gpu}, rank, 3);
      const Trial trial(good, rank, 3);
      stage.self.sync();
      stage.stream.run(odd.collective());
      expect_failure(stage, WPL_ERR_INVALID, {"allreduce", "disagree on the count"});
      EXPECT_EQ(run_all(stage, {good}), 0U);

      const Trial moved({.kind = WPL_COLLECTIVE_ALLGATHER, .count = count, .memory = stage.gpu},
                        rank, 3);
      wpl_collective named = moved.collective();
      named.type = WPL_TYPE_BYTE;
      named.element_bytes = 4;
      named.type_name = rank == 2 ? "complex32" : "pixel";
      stage.stream.run(named);
      expect_failure(stage, WPL_ERR_INVALID, {"disagree on the type", "complex32"});
      named.type_name = "pixel";
      stage.stream.run(named);
      stage.finish_well();
      moved.check();

      wpl_collective refused = trial.collective();
      refused.op = rank == 1 ? 9 : WPL_REDUCTION_SUM;
      EXPECT_EQ(wpl_collective_enqueue(stage.comm.handle(), &refused, stage.app_stream.handle()),
                rank == 1 ? WPL_ERR_INVALID : WPL_OK);
      if (rank == 1) {
        stage.finish_well();  // It has heard.
      } else {
        expect_failure(stage, WPL_ERR_INVALID, {"no reduction 9"});
      }
      EXPECT_EQ(run_all(stage, {good}), 0U);

      // Rank 0 gives up three before the others come. Rank 1 hears of each without rank 2.
      for (int turn = 0; turn < 3; ++turn) {
        for (int i = 0; i < 3 && turn == rank; ++i) {
          stage.stream.run(trial.collective(), {.timeout = rank == 0 ? 5ms : 10s});
          expect_failure(stage, WPL_ERR_TIMEOUT,
                         {"allreduce", "timed out after 5 ms", "not started"});
        }
        stage.self.sync();
      }
      EXPECT_EQ(run_all(stage, {good, good}), 0U);
    }
  });
}

// The first ranks of two comms fill a real GPU. On the double, their partners are as late.
TEST_P(StreamMappedCollectives, MakeRoomForRanksThatShareTheGpu) {
  among(
      4,
      [](Stage& stage) {
        warpline::Comm pair = stage.comm.split(stage.self.rank() / 2, 0).value();
        warpline::Stream stream(pair, stage.app_stream.handle());
        for (int i = 0; i < 20; ++i) {
          stream.run(warpline::barrier());
          stage.app_stream.synchronize();
          std::this_thread::sleep_for(2ms);
        }
        Trial trial({.count = 600'000, .memory = stage.gpu}, pair.rank(), 2);
        for (const bool is_late : {false, pair.rank() == 1}) {
          trial.reset();
          stage.self.sync();
          std::this_thread::sleep_for(!is_late ? 0ms : stage.gpu == Kind::kCuda ? 100ms : 1100ms);
          stream.run(trial.collective());
          stage.app_stream.synchronize();
          expect_ok(wpl_port_status(pair.handle(), 0));
          stage.self.sync();
          trial.check();
        }
      },
      false);
}

// The SM that a block leaves may go to another kernel, and never to the block's successor.
TEST_P(StreamMappedCollectives, ThatAreLongNeedOnlyOneBlockOfARankToRun) {
  if (GetParam().gpu == Gpu::kCuda || GetParam().layout == Layout::kThreads) {
    GTEST_SKIP() << "needs a test accelerator for each rank";
  }
  among(2, [](Stage& stage) {
    Trial trial({.count = 600'000, .memory = stage.gpu}, stage.self.rank(), 2);
    TestStreams& streams = TestAccelerator::current().streams();
    streams.hold_later_blocks(!stage.is_first());
    stage.stream.run(trial.collective());
    stage.is_first() ? stage.app_stream.synchronize() : void();
    stage.self.sync();
    streams.hold_later_blocks(false);
    stage.finish_well();
    trial.check();
  });
}

TEST_P(StreamMappedCollectives, EndWellAfterARankThatHasFinishedHasGone) {
  among(2, [](Stage& stage) {
    const Trial trial({.count = 600'000, .memory = stage.gpu}, stage.self.rank(), 2);
    stage.self.sync();
    stage.stream.run(trial.collective());
    stage.finish_well();
    stage.self.reconnect("");
    trial.check();
  });
}

TEST_P(StreamMappedCollectives, EndWhenARankLeavesOrTheCommIsAborted) {
  among(3, [](Stage& stage) {
    const Trial trial({.count = 50'000, .memory = stage.gpu}, stage.self.rank(), 3);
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

}  // namespace
}  // namespace suite
