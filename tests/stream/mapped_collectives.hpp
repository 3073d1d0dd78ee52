// The fixture of the collectives on streams among ranks that map each other's workspace.
#pragma once

#include <deque>
#include <thread>

#include "collective/trial.hpp"
#include "stream/stage.hpp"

namespace suite {

class MappedCollectivesTest : public StageTest {
 protected:
  void SetUp() override {
    if (transports().front().gpu_path == nullptr) {
      GTEST_SKIP() << "needs ranks that map each other's memory";
    }
  }

  /// `play` starts when they are mapped, or else at once.
  static void among(int ranks, const Play& play, bool waits = true) {
    Job job = GetParam().job();
    job.ranks = ranks;
    run(job, [&](Rank& self) {
      const std::unique_ptr<AppStream> app_stream = AppStream::make(job.layout);
      play_on(transports(nullptr).front(), self, *app_stream, "", [&](Stage& stage) {
        if (waits) {
          await_mapping(stage);
        }
        play(stage);
      });
    });
  }

  /// How many commands the GPU has posted.
  static std::uint64_t commands(Stage& stage) {
    wpl::on_gpu::PortHandle port{};
    std::memcpy(&port, warpline::device_handle(stage.comm).opaque, sizeof port);
    return *std::ranges::max_element(port.control->commands) >> 16;
  }

  // All ranks take the same way, and so leave together.
  static void await_mapping(Stage& stage) {
    for (int tries = 0; tries < 1000; ++tries) {
      const std::uint64_t before = commands(stage);
      stage.stream.run(warpline::barrier());
      stage.finish_well();
      if (commands(stage) == before) {
        return;
      }
      std::this_thread::sleep_for(2ms);
    }
    FAIL() << "the workspaces were never mapped";
  }

  /// Enqueues them all, checks them all, and returns how many went by the port.
  static std::uint64_t run_all(Stage& stage, const std::vector<Case>& cases) {
    std::deque<Trial> trials;
    for (const Case& each : cases) {
      trials.emplace_back(each, stage.self.rank(), stage.self.size());
    }
    const std::uint64_t before = commands(stage);
    stage.self.sync();
    for (const Trial& trial : trials) {
      stage.stream.run(trial.collective());
    }
    stage.finish_well();
    stage.self.sync();
    for (std::size_t i = 0; i < cases.size(); ++i) {
      const Step step(stage.self, cases[i].name());
      trials[i].check();
    }
    return commands(stage) - before;
  }

  static void expect_failure(Stage& stage, wpl_status status, Words words, Where where = {}) {
    stage.finish();
    expect_status(wpl_port_status(stage.comm.handle(), WPL_PORT_CLEAR), status, words, where);
  }
};

}  // namespace suite
