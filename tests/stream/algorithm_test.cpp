// The algorithms of GPU collectives that a call's size alone does not select.
#include "coll/collectives.hpp"
#include "stream/fifos.hpp"
#include "stream/mapped_collectives.hpp"

namespace suite {
namespace {

class StreamAlgorithms : public MappedCollectivesTest {
 protected:
  /// A count of float32 that takes several laps of the pipelined algorithm.
  static std::uint64_t long_count(const Stage& stage) {
    return stage.gpu == Kind::kCuda ? 6'000'004 : 600'004;
  }

  /// Runs the trial once, and expects it to need no host.
  static void run_alone(Stage& stage, Trial& trial, const std::function<void()>& enqueue) {
    trial.reset();
    stage.self.sync();
    const std::uint64_t before = commands(stage);
    enqueue();
    stage.finish_well();
    EXPECT_EQ(commands(stage), before);
    stage.self.sync();
    trial.check();
  }

  /// It reads the verdict of the last collective that offered a window.
  static bool was_zero_copy(Stage& stage) {
    wpl::Comm& comm = inner_comm(stage);
    wpl::Workspace* own = nullptr;
    {
      const wpl::Comm::Lock comm_lock(comm);
      own = wpl::coll::Collectives::of(comm).workspaces()->own();
    }
    std::uint64_t verdict = 0;
    const std::span word = std::as_writable_bytes(std::span(&own->parts.is_zero_copy, 1));
    memory(stage.gpu).read(word, [&](auto image) { std::memcpy(&verdict, image.data(), 8); });
    memory(stage.gpu).write(word, [](auto image) { std::ranges::fill(image, std::byte{0}); });
    return verdict != 0;
  }

  /// A window with each of a collective's buffers.
  struct Windows {
    Windows(Stage& stage, const wpl_collective& of) {
      const std::size_t width = width_of(of.type);
      for (const warpline::ConstBuffer buffer :
           {warpline::ConstBuffer(of.input, of.input_count * width),
            warpline::ConstBuffer(of.output, of.output_count * width)}) {
        if (of.flags != WPL_IN_PLACE || std::exchange(has_skipped_input, true)) {
          regions.emplace_back(buffer, warpline::RegionOptions{.context = stage.self.context()});
          windows.emplace_back(stage.comm, &regions.back());
        }
      }
    }

    bool has_skipped_input = false;
    std::deque<warpline::Region> regions;
    std::deque<warpline::Window> windows;
  };
};
INSTANTIATE_TEST_SUITE_P(, StreamAlgorithms,
                         testing::ValuesIn(kStagePlatforms.begin(), kStagePlatforms.begin() + 2),
                         testing::PrintToStringParamName());

TEST_P(StreamAlgorithms, OfAnAllToAllVReadItsListsOnTheGpu) {
  for (const int ranks : {2, 5}) {
    among(ranks, [&](Stage& stage) {
      std::vector<Case> cases;
      for (const std::uint64_t count : {0UL, 7UL, 9'001UL, long_count(stage) / 2}) {
        for (const bool in_place : {false, true}) {
          cases.push_back({.kind = WPL_COLLECTIVE_ALLTOALLV,
                           .count = count,
                           .type = count == 7 ? WPL_TYPE_UINT8 : WPL_TYPE_INT32,
                           .memory = stage.gpu,
                           .in_place = in_place != (stage.self.rank() == 1),
                           .misalignment = count == 9'001 ? 1UL : 0UL,
                           .list_memory = stage.gpu});
        }
      }
      EXPECT_EQ(run_all(stage, cases), 0U);
    });
  }
}

TEST_P(StreamAlgorithms, OfAnAllToAllVTakeTheHostsListsAsTheyWereAtTheCall) {
  among(2, [](Stage& stage) {
    Payload out = Payload::of(stage.self.rank(), 3000, stage.gpu);
    Payload in(3000, stage.gpu);
    std::array<std::uint64_t, 2> counts{};
    counts.at(stage.peer) = 3000;
    const wpl_collective exchange =
        warpline::alltoallv(std::span(out.data(), 3000), std::span(in.data(), 3000),
                            {.input_counts = counts.data(), .output_counts = counts.data()});
    const AppStream::Graph replay = stage.app_stream.capture([&] { stage.stream.run(exchange); });
    counts = {};
    stage.self.sync();
    const std::uint64_t before = commands(stage);
    replay();
    stage.finish_well();
    EXPECT_EQ(commands(stage), before);
    in.expect(stage.peer);
  });
}

TEST_P(StreamAlgorithms, OfAnAllToAllVNameAWrongCountAndGoOn) {
  among(2, [](Stage& stage) {
    const Case good{.kind = WPL_COLLECTIVE_ALLTOALLV,
                    .count = 30,
                    .memory = stage.gpu,
                    .list_memory = stage.gpu};
    OnGpu<std::array<std::uint64_t, 2>> counts(stage.gpu, 1);
    for (const auto& [count, words] : {std::pair{31UL, "has room for"}, {~0UL, "the buffer has"}}) {
      const Trial trial(good, stage.self.rank(), 2);
      counts.set({0, count});
      wpl_collective wrong = trial.collective();
      if (stage.is_first()) {
        wrong.input = wrong.output;
        wrong.input_count = wrong.output_count;
        wrong.output = const_cast<void*>(trial.collective().input);
        wrong.output_count = trial.collective().input_count;
        wrong.input_counts = counts.at()->data();
        wrong.output_counts = trial.collective().input_counts;
        wrong.output_offsets = nullptr;
      }
      stage.stream.run(wrong);
      expect_failure(stage, WPL_ERR_INVALID, {words});
      EXPECT_EQ(run_all(stage, {good}), 0U);
    }
  });
}

// A broadcast is scattered, and a reduce takes two shots. The odd count leaves a short last share.
TEST_P(StreamAlgorithms, ThatHaveARootShareItsWorkAmongThePeers) {
  for (const int ranks : {3, 4}) {
    among(ranks, [&](Stage& stage) {
      std::vector<Case> cases;
      for (const wpl_collective_kind kind : {WPL_COLLECTIVE_BROADCAST, WPL_COLLECTIVE_REDUCE}) {
        for (int root = 0; root < ranks; ++root) {
          const bool is_plain = root % 2 == 0;
          cases.push_back({.kind = kind,
                           .count = root == 2 ? 270'001 : long_count(stage) + 1,
                           .type = is_plain ? WPL_TYPE_FLOAT32 : WPL_TYPE_INT32,
                           .reduction = is_plain ? WPL_REDUCTION_AVERAGE : WPL_REDUCTION_MAX,
                           .root = root,
                           .memory = stage.gpu,
                           .in_place = root % 3 == 0,
                           .misalignment = root == 1 ? 1UL : 0UL});
        }
      }
      EXPECT_EQ(run_all(stage, cases), 0U);
    });
  }
}

TEST_P(StreamAlgorithms, AreZeroCopyInWindows) {
  for (const int ranks : {2, 3}) {
    among(ranks, [&](Stage& stage) {
      int turn = ranks;
      for (const wpl_collective_kind kind :
           {WPL_COLLECTIVE_ALLREDUCE, WPL_COLLECTIVE_ALLGATHER, WPL_COLLECTIVE_REDUCE_SCATTER}) {
        const bool is_bfloat = ++turn % 3 == 0;
        const Case each{.kind = kind,
                        .count = long_count(stage) * (is_bfloat ? 2 : 1) *
                                 (kind == WPL_COLLECTIVE_ALLREDUCE ? 2 : 1),
                        .type = is_bfloat ? WPL_TYPE_BFLOAT16 : WPL_TYPE_FLOAT32,
                        .reduction = is_bfloat ? WPL_REDUCTION_AVERAGE : WPL_REDUCTION_SUM,
                        .memory = stage.gpu,
                        .in_place = turn % 2 == 0};
        const Step step(stage.self, each.name());
        Trial trial(each, stage.self.rank(), ranks);
        const Windows windows(stage, trial.collective());
        run_alone(stage, trial, [&] { stage.stream.run(trial.collective()); });
        EXPECT_TRUE(was_zero_copy(stage));
      }
    });
  }
}

TEST_P(StreamAlgorithms, InAGraphOutlastOneRanksWindow) {
  among(2, [](Stage& stage) {
    Trial trial({.count = 2 * long_count(stage), .type = WPL_TYPE_FLOAT32, .memory = stage.gpu},
                stage.self.rank(), 2);
    Windows windows(stage, trial.collective());
    const AppStream::Graph replay =
        stage.app_stream.capture([&] { stage.stream.run(trial.collective()); });
    run_alone(stage, trial, replay);
    EXPECT_TRUE(was_zero_copy(stage));
    if (stage.is_first()) {
      windows.windows.pop_back();
    }
    run_alone(stage, trial, replay);
    EXPECT_FALSE(was_zero_copy(stage));
  });
}

TEST_P(StreamAlgorithms, NeedNotAgreeOnTheirBoundOfSms) {
  among(2, [](Stage& stage) {
    for (const std::uint64_t count : {1'500UL, 100'000UL, 300'000UL, long_count(stage)}) {
      Trial trial({.count = count, .memory = stage.gpu}, stage.self.rank(), 2);
      wpl_collective bounded = trial.collective();
      for (const std::uint32_t most : {1, 3}) {
        bounded.max_sms = stage.is_first() ? most : 0;
        run_alone(stage, trial, [&] { stage.stream.run(bounded); });
        if (stage.gpu == Kind::kDouble && stage.is_first()) {
          EXPECT_LE(TestAccelerator::current().streams().blocks_of_last_launch.load(), most);
        }
      }
    }
  });
}

TEST_P(StreamAlgorithms, ThatAreLongTakeNoSmsWhileAPeerIsLate) {
  among(2, [](Stage& stage) {
    EXPECT_EQ(run_all(stage, {{.memory = stage.gpu}}), 0U);
    Trial trial({.count = 4 << 20, .memory = stage.gpu}, stage.self.rank(), 2);
    run_alone(stage, trial, [&] {
      if (stage.is_first()) {
        stage.stream.run(trial.collective());
        std::this_thread::sleep_for(100ms);
        if (stage.gpu == Kind::kDouble) {
          EXPECT_LE(TestAccelerator::current().streams().running_blocks, 1);
        }
      }
      stage.self.sync();
      if (!stage.is_first()) {
        stage.stream.run(trial.collective());
      }
    });
  });
}

TEST_P(StreamAlgorithms, ThatAreShortLeaveTheirSmsWhileAPeerIsLate) {
  among(2, [](Stage& stage) {
    const std::uint64_t scale = stage.gpu == Kind::kCuda ? 4 : 1;
    for (const std::uint64_t count : {1'500UL, 30'000 * scale, 262'400UL}) {
      Trial trial({.count = count, .memory = stage.gpu}, stage.self.rank(), 2);
      run_alone(stage, trial, [&] {
        if (stage.is_first()) {
          stage.stream.run(trial.collective());
          std::this_thread::sleep_for(1200ms);
          while (stage.gpu == Kind::kDouble &&
                 TestAccelerator::current().streams().running_blocks > 1) {
            std::this_thread::sleep_for(1ms);
          }
        }
        stage.self.sync();
        if (!stage.is_first()) {
          stage.stream.run(trial.collective());
        }
      });
    }
  });
}

}  // namespace
}  // namespace suite
