// Closing one comm, or destroying one group, while the GPU waits for something else.
#include <cmath>

#include "stream/fifos.hpp"

namespace suite {
namespace {

class StreamClosings : public StageTest {
 protected:
  /// Streams that share a hardware queue would wait for each other.
  static void with_many_queues(const Play& play) {
    Job job = GetParam().job();
    job.work_queues = "32";
    run(job, [&](Rank& self) {
      const std::unique_ptr<AppStream> app_stream = AppStream::make();
      play_on(transports().front(), self, *app_stream, "", play);
    });
  }

  static wpl::Pool::Lease take_pinned(Stage& stage) {
    wpl::Pool::Lease lease =
        wpl::Port::of(inner_comm(stage)).pinned_memory().take(sizeof(DeviceCompletion));
    *lease.as<DeviceCompletion>() = {WPL_PENDING, 0, 0, 0, 0};
    return lease;
  }

  /// Runs `calls` while `stream` has a kernel that is not the library's, and that waits for them.
  static void beside_foreign_kernel(Stage& stage, AppStream& stream,
                                    const std::function<void()>& calls) {
    const wpl::Pool::Lease lease = take_pinned(stage);
    const std::atomic_ref released(*lease.as<std::uint64_t>());
    released = 0;
    stream.launch({.kind = Act::kSleep,
                   .team = Act::kThread,
                   .value = 10'000'000'000,
                   .counter = lease.as<std::uint64_t>()});
    calls();
    EXPECT_FALSE(stream.is_idle()) << "a call has waited for all the GPU's work";
    released = 1;
    stream.synchronize();
  }
};
SUITE_ON_PROCESS_STAGES(StreamClosings);

TEST_P(StreamClosings, WaitOnlyForTheirOwnComm) {
  with_many_queues([](Stage& stage) {
    const std::unique_ptr<AppStream> other_stream = AppStream::make();
    const std::unique_ptr<AppStream> third_stream = AppStream::make();
    Payload buffer(kLongBytes, stage.gpu);
    OnGpu<float> value(stage.gpu, 1);
    Payload unsent(8, stage.gpu);
    for (const auto& [aborts, forks] :
         {std::pair{false, false}, {true, false}, {false, true}, {true, true}}) {
      const Step step(stage.self, fmt::format("aborts {}, forks {}", aborts, forks));
      warpline::Comm other = stage.comm.split(0, 0).value();
      warpline::Stream on_other(other, other_stream->handle());
      stage.is_first() ? other.send(buffer, 1, 0) : void(other.recv(buffer, 0, 0));
      for (int i = 0; i < 20; ++i) {
        on_other.run(warpline::allreduce(std::span(value.at(), 1)));
        stage.is_first() ? on_other.send(buffer, 1, 0) : on_other.recv(buffer, 0, 0);
        other_stream->synchronize();
      }
      stage.is_first() ? buffer.blank() : buffer.fill(1);
      const wpl::Pool::Lease pinned = take_pinned(stage);
      auto* const completion = pinned.as<DeviceCompletion>();
      stage.self.sync();
      if (stage.is_first()) {
        stage.recv(From::kStream, buffer, 0);
        other_stream->launch({.kind = Act::kSleep, .value = 100'000'000});
        warpline::Batch batch(other, other_stream->handle());
        batch.recv(unsent, 1, 5, {.completion = completion});
        if (forks) {  // A comm that names two streams runs on a side stream.
          batch.on(other, third_stream->handle()).recv({}, 1, 6);
        }
        batch.enqueue();
        if (aborts) {
          other.abort();
          other.close();
        } else {
          expect_refusal([&] { other.close(); }, WPL_ERR_ABORTED, {"on the GPU", "rank 1"});
        }
        EXPECT_EQ(completion->status, WPL_ERR_ABORTED);
        other_stream->synchronize();
        EXPECT_FALSE(stage.app_stream.is_idle());
      }
      stage.self.sync();
      stage.is_first() ? void() : stage.send(From::kStream, buffer, 0);
      stage.finish_well();
      buffer.expect(1);
    }
  });
}

TEST_P(StreamClosings, LeaveTheirMemoryToACallThatMayWait) {
  with_many_queues([](Stage& stage) {
    const std::unique_ptr<AppStream> foreign = AppStream::make();
    const auto count_blocks = [] {
      TestAccelerator* const gpu = TestAccelerator::if_any();
      return gpu != nullptr ? std::optional(gpu->counts().pinned_blocks) : std::nullopt;
    };
    OnGpu<std::uint64_t> word(stage.gpu, 1);
    word.set(1);
    const std::optional<std::size_t> before = count_blocks();
    warpline::Comm other = stage.comm.split(0, 0).value();
    other.open_port();
    beside_foreign_kernel(stage, *foreign, [&] {
      other.close();
      stage.comm.barrier();
      stage.stream.wait_word(word.at(), 1);
      stage.app_stream.synchronize();
    });
    EXPECT_TRUE(!before || count_blocks() > before);
    stage.comm.synchronize_port();
    EXPECT_EQ(count_blocks(), before);

    // With a device handle out, the GPU is never known to be quiet.
    static_cast<void>(device_handle(stage.comm));
    stage.comm.split(0, 0).value().open_port();
    const std::optional<std::size_t> after_one = count_blocks();
    for (int closed = 2; closed <= 17; ++closed) {
      stage.comm.split(0, 0).value().open_port();
      EXPECT_TRUE(!before || (count_blocks() == after_one) == (closed == 17)) << closed;
    }
  });
}

TEST_P(StreamClosings, DoNotWaitForOtherWorkWithALiveGraphOrADeviceHandle) {
  with_many_queues([](Stage& stage) {
    const std::unique_ptr<AppStream> foreign = AppStream::make();
    OnGpu<float> value(stage.gpu, 1);
    std::vector<warpline::Comm> comms;
    std::vector<AppStream::Graph> graphs;
    for (int i = 0; i < 18; ++i) {
      warpline::Comm& comm = comms.emplace_back(stage.comm.split(0, 0).value());
      comm.open_port();
      if (i == 0) {
        static_cast<void>(device_handle(comm));
      } else if (i < 3) {
        graphs.emplace_back(stage.app_stream.capture([&] {
          warpline::Stream(comm, stage.app_stream.handle())
              .run(warpline::allreduce(std::span(value.at(), 1)));
        }))();
        stage.app_stream.synchronize();
      }
    }
    stage.self.sync();
    beside_foreign_kernel(stage, *foreign, [&] {
      comms.at(1).abort();
      for (warpline::Comm& comm : comms) {
        comm.close();
      }
    });
  });
}

TEST_P(StreamClosings, KeepTheMemoryOfAGraphThatHasYetToRun) {
  with_many_queues([](Stage& stage) {
    Payload buffer(8, stage.gpu);
    OnGpu<float> value(stage.gpu, 1);
    value.set(1);
    warpline::Comm other = stage.comm.split(0, 0).value();
    other.open_port();
    const AppStream::Graph graph = stage.app_stream.capture([&] {
      warpline::Stream on_other(other, stage.app_stream.handle());
      on_other.run(warpline::allreduce(std::span(value.at(), 1)));
      warpline::Batch(other, stage.app_stream.handle())
          .recv(buffer, stage.peer, 0)
          .send(buffer, stage.peer, 0)
          .enqueue();
    });
    graph();
    stage.app_stream.synchronize();
    EXPECT_EQ(value.get(), 2);
    stage.self.sync();
    beside_foreign_kernel(stage, stage.app_stream, [&] {
      stage.is_first() ? graph() : void();
      other.abort();
      other.close();
    });
    EXPECT_EQ(std::isnan(value.get()), stage.is_first());
  });
}

TEST_P(StreamClosings, ReportAGraphThatFailsAfterwards) {
  Job job = GetParam().job();
  job.may_print = true;
  const Outcome outcome = launch(job, [&](Rank& self) {
    const std::unique_ptr<AppStream> app_stream = AppStream::make();
    play_on(transports().front(), self, *app_stream, "", [](Stage& stage) {
      Payload buffer(8, stage.gpu);
      warpline::Comm other = stage.comm.split(0, 0).value();
      if (stage.is_first()) {
        other.open_port();
        const AppStream::Graph graph = stage.app_stream.capture(
            [&] { warpline::Stream(other, stage.app_stream.handle()).recv(buffer, 1, 0); });
        beside_foreign_kernel(stage, stage.app_stream, [&] {
          graph();
          other.close();
        });
      }
      stage.self.sync();
    });
  });
  if (!outcome.skip_reason.empty()) {
    GTEST_SKIP() << outcome.skip_reason;
  }
  EXPECT_NE(outcome.output.find("rank 0: closing a comm: a graph or a kernel"), std::string::npos)
      << outcome.output;
  EXPECT_NE(outcome.problems.find("exited with status 1"), std::string::npos) << outcome.problems;
}

TEST_P(StreamClosings, OfAGroupWaitOnlyForItsOwnLaunches) {
  with_many_queues([](Stage& stage) {
    const std::unique_ptr<AppStream> foreign = AppStream::make();
    OnGpu<std::uint64_t> word(stage.gpu, 1);
    word.set(1);
    for (const bool in_graph : {false, true}) {
      const wpl::Pool::Lease pinned = take_pinned(stage);
      auto* const completion = pinned.as<DeviceCompletion>();
      std::optional<Group> group(stage.comm);
      group->wait_word(word.at(), 1, kAnySource, {.completion = completion}).prepare();
      const auto enqueue = [&] { group->enqueue(stage.app_stream.handle()); };
      const AppStream::Graph launch = in_graph ? stage.app_stream.capture(enqueue) : enqueue;
      const auto run_and_destroy = [&] {
        stage.app_stream.launch({.kind = Act::kSleep, .value = 100'000'000});
        launch();
        group.reset();
        EXPECT_EQ(completion->status, WPL_OK);
      };
      in_graph ? run_and_destroy() : beside_foreign_kernel(stage, *foreign, run_and_destroy);
      stage.finish_well();
    }
  });
}

}  // namespace
}  // namespace suite
