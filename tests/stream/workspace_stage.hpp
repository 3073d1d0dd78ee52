// The fixture of tests that begin with a comm which has not used its GPU.
#pragma once

#include "collective/trial.hpp"
#include "harness/gpus.hpp"
#include "stream/fifos.hpp"

namespace suite {

class WorkspaceStageTest : public StageTest {
 protected:
  void SetUp() override {
    if (transports().front().gpu_path == nullptr || suite_gpus() == "slow") {
      GTEST_SKIP() << "needs ranks that map each other's memory promptly";
    }
  }

  [[nodiscard]] static bool has_a_double_for_each_rank() {
    return GetParam().gpu == Gpu::kDouble && GetParam().layout == Layout::kProcesses;
  }

  /// Unlike play_on(), it opens no port.
  static void among(const Job& job, const Play& play) {
    run(job, [&](Rank& self) {
      const std::unique_ptr<AppStream> app_stream = AppStream::make(job.layout);
      const Transport transport = transports(nullptr).front();
      self.reconnect(transport.settings() + kBounded);
      Stage stage(self, *app_stream, job.gpu == Gpu::kCuda ? Kind::kCuda : Kind::kDouble,
                  transport);
      self.sync();
      play(stage);
      self.sync();
    });
  }
  static void among(int ranks, const Play& play) {
    Job job = GetParam().job();
    job.ranks = ranks;
    among(job, play);
  }

  /// How many commands the GPU has posted to the proxy.
  static std::uint64_t commands(Stage& stage) {
    return *std::ranges::max_element(wpl::Port::of(inner_comm(stage)).handle().control->commands) >>
           16;
  }

  /// Waits for every rank's stream, and checks the result.
  static void finish_and_check(Stage& stage, const Trial& trial, Where where = {}) {
    stage.finish_well(where);
    stage.self.sync();
    trial.check(where);
  }
};

#define SUITE_ON_WORKSPACE_STAGES(suite)                                                \
  INSTANTIATE_TEST_SUITE_P(                                                             \
      , suite, testing::ValuesIn(kStagePlatforms.begin(), kStagePlatforms.begin() + 3), \
      testing::PrintToStringParamName())

}  // namespace suite
