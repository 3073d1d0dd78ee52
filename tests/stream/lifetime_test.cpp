// Streams and graphs keep no memory that the application has let go of, and write none.
#include "gpu/port.hpp"
#include "harness/gpu.hpp"
#include "stream/fifos.hpp"

namespace suite {
namespace {

class StreamLifetimes : public StageTest {
 protected:
  static bool is_quiet(Stage& stage) {
    auto& comm = *reinterpret_cast<wpl::Comm*>(stage.comm.handle());
    return wpl::Port::if_open(comm)->job_queue().is_quiet();
  }

  static void expect_mappings(std::size_t count, Where where = {}) {
    if (TestAccelerator::if_any() != nullptr && gpu().counts().mappings != count) {
      where.fail(fmt::format("there are {} mappings", gpu().counts().mappings));
    }
  }

  /// From rank 1 to rank 0. Returns the path.
  static std::string carry(Stage& stage, Payload& buffer) {
    return (stage.is_first() ? stage.comm.irecv(buffer, 1) : stage.comm.isend(buffer, 0))
        .wait()
        .path;
  }
};
SUITE_ON_PROCESS_STAGES(StreamLifetimes);

TEST_P(StreamLifetimes, OfMessagesEndWithThem) {
  on_one_transport([](Stage& stage) {
    if (gpus_map_each_other()) {
      open_gates(stage);
    }
    for (const From from : kEveryStarter) {
      Payload buffer(kLongBytes, stage.gpu);
      stage.is_first() ? buffer.fill(1) : buffer.blank();
      stage.is_first() ? stage.send(from, buffer, 0) : stage.recv(from, buffer, 0);
      stage.finish_well();
      buffer.expect(1);
      expect_mappings(gpus_map_each_other() ? 1 : 0);  // That is the peer's FIFO.
    }
  });
}

TEST_P(StreamLifetimes, OfMappingsEndWhenEitherRankOpensAPort) {
  run(GetParam().job(), [](Rank& self) {
    const Kind kind = GetParam().gpu == Gpu::kCuda ? Kind::kCuda : Kind::kDouble;
    for (const int opener : {0, 1}) {
      self.reconnect("ipc_cache_time = off");
      Payload first(2 * kMiB, kind);
      Payload second(2 * kMiB, kind);
      const auto pass = [&](Payload& buffer) -> std::string {
        return (self.rank() == 0 ? self.comm().irecv(buffer, 1) : self.comm().isend(buffer, 0))
            .wait()
            .path;
      };
      EXPECT_EQ(pass(first), gpus_map_each_other() ? kDirect : kStaged);
      // The port may be another context's, since the driver is the process's.
      const warpline::Context other("");
      warpline::Comm alone =
          warpline::Comm::from_id(warpline::Comm::create_id(), 0, 1, {.context = &other});
      if (self.rank() == opener) {
        alone.open_port();
        expect_mappings(0);
      }
      self.sync();
      EXPECT_EQ(pass(second), kStaged);
      self.sync();
    }
  });
}

TEST_P(StreamLifetimes, OfAWindowsAndAChannelsMappingsAreTheirOwn) {
  on_one_transport([](Stage& stage) {
    static_cast<void>(device_handle(stage.comm));  // Kernels may now wait at any time.
    const std::string mapped = stage.is_mapped() ? kDirect : stage.transport.path("staged");
    // The peer's next allocation has the same address, where an old mapping would be in the way.
    for (int turn = 0; turn < 4; ++turn) {
      Payload buffer(2 * kMiB, stage.gpu);
      if (turn % 2 == 0) {
        const Channel channel = stage.one_way(buffer);
        EXPECT_EQ(carry(stage, buffer), mapped);
      } else {
        const Region region(buffer, {.context = stage.self.context()});
        Window window(stage.comm, &region);
        if (turn == 1) {
          static_cast<void>(device_handle(window));
        }
        window.get(std::span(buffer).first(8), stage.peer, 8);
        // The get does not wait for a mapping that is slow to open.
        std::this_thread::sleep_for(suite_gpus() == "slow" ? 1s : 0s);
        EXPECT_EQ(carry(stage, buffer), mapped);
        stage.self.sync();
      }
      expect_mappings(0);
      EXPECT_EQ(carry(stage, buffer), stage.transport.path("staged"));
    }
  });
}

TEST_P(StreamLifetimes, OfAGraphsRecordsEndWithIt) {
  on_one_transport([](Stage& stage) {
    using Values = std::array<std::int32_t, 40'000>;
    OnGpu<Values> values(stage.gpu, 1);
    for (int turn = 0; turn < 3; ++turn) {
      Values ones{};
      ones.fill(1);
      values.set(ones);
      AppStream::Graph replay = stage.app_stream.capture([&] {
        stage.stream.run(warpline::allreduce(std::span(values.at()->data(), ones.size())));
      });
      replay();
      stage.finish_well();
      EXPECT_FALSE(is_quiet(stage));
      replay();
      replay = nullptr;  // It is still running.
      stage.finish_well();
      EXPECT_EQ(values.get().back(), 4);
      sleep_until([&] { return is_quiet(stage); });
    }
  });
}

TEST_P(StreamLifetimes, OfAnyNumberOfStreamsLeaveNothingBehind) {
  on_one_transport([](Stage& stage) {
    OnGpu<std::uint64_t> word(stage.gpu, 1);
    word.set(0);
    for (std::size_t i = 0; stage.is_first() && i < wpl::on_gpu::kMarks + 10; ++i) {
      const std::unique_ptr<AppStream> app_stream = AppStream::make();
      warpline::Stream(stage.comm, app_stream->handle()).wait_word(word.at(), 0, stage.peer);
    }
    EXPECT_TRUE(is_quiet(stage));
  });
}

TEST_P(StreamLifetimes, OfARegionEndForThePeersKernelsToo) {
  on_one_transport([](Stage& stage) {
    Payload source = Payload::of(1, 8, stage.gpu);
    for (int turn = 0; turn < 5; ++turn) {
      Place place(stage.self, 8, stage.gpu, false);
      Window window = window_on_rank_1(stage.self, place);
      const Act put{.kind = Act::kPut,
                    .data = chars(source),
                    .bytes = 8,
                    .peer = 1,
                    .window = device_handle(window)};
      std::this_thread::sleep_for(50ms);  // The progress thread has begun to nap.
      stage.self.sync();
      if (stage.is_first()) {
        stage.self.await_signal(1);
        stage.act(put);
        stage.finish_badly(WPL_ERR_INVALID, {"destroyed the region"});
      } else {
        place.destroy_region();
        stage.self.signal(0);
      }
      stage.self.sync();
      EXPECT_EQ(place.read(), Bytes(8));
    }
  });
}

// One thread takes about 0.2 s for the copy on an idle GPU. The double takes 2 s, in five steps,
// which is longer than the receiver would wait for a sender that showed no progress.
TEST_P(StreamLifetimes, OfAChannelOutlastASendThatBeganBeforeItsReceiveFailed) {
  for (const bool closes_comm : {false, true}) {
    on_one_transport([&](Stage& stage) {
      if (!stage.is_mapped()) {
        return;
      }
      Payload buffer(stage.gpu == Kind::kCuda ? 16 * kMiB : kLongBytes, stage.gpu);
      wpl_channel* channel = nullptr;
      wpl_channel_options end{};
      end.struct_bytes = sizeof end;
      end.flags = stage.is_first() ? WPL_CHANNEL_SEND : WPL_CHANNEL_RECV;
      end.peer = stage.peer;
      end.data = buffer.data();
      end.bytes = buffer.size();
      expect_ok(wpl_channels_create(stage.comm.handle(), &end, 1, WPL_DEFAULT_TIMEOUT, &channel));
      wpl_device_channel handle{};
      expect_ok(wpl_channel_device_handle(channel, WPL_DEVICE_VERSION, &handle));
      if (stage.is_first()) {
        buffer.fill(1);
        if (stage.gpu == Kind::kDouble) {
          gpu().streams().copy_delay = 400ms;
        }
        stage.act({.kind = Act::kFire, .team = Act::kThread, .channel = handle});
        stage.self.signal(1);
        stage.finish();
        wpl_port_status(stage.comm.handle(), WPL_PORT_CLEAR);
        stage.self.signal(1);
        stage.self.await_signal(1);
        return;
      }
      stage.self.await_signal(0);
      stage.act({.kind = Act::kFire, .timeout_us = 40'000, .channel = handle});
      stage.finish();
      wpl_port_status(stage.comm.handle(), WPL_PORT_CLEAR);
      closes_comm ? stage.comm.close() : wpl_channel_destroy(channel);
      buffer.blank();
      stage.self.await_signal(0);
      buffer.expect_blank();
      stage.self.signal(0);
    });
  }
}

TEST_P(StreamLifetimes, MayEndDuringACaptureAndStillWaitForTheGpu) {
  on_one_transport([](Stage& stage) {
    Payload buffer(kLongBytes, stage.gpu);
    std::optional<Channel> channel = stage.one_way(buffer);
    static_cast<void>(device_handle(*channel));
    OnGpu<std::uint64_t> word(stage.gpu, 1);
    word.set(0);
    const std::unique_ptr<AppStream> other = AppStream::make();
    other->launch({.kind = Act::kSleep, .value = 300'000'000});
    const AppStream::Graph graph = stage.app_stream.capture([&] {
      stage.stream.wait_word(word.at(), 0, stage.peer);
      std::jthread([&] { channel.reset(); }).join();
    });
    EXPECT_TRUE(other->is_idle());
    graph();
    stage.app_stream.synchronize();
    expect_ok(wpl_port_status(stage.comm.handle(), 0));
  });
}

// The double fails the test if a kernel writes the window's table after it has been freed.
TEST(StreamClosing, WithAChannelAndAWindowLeavesNoCopyInFlight) {
  run({.gpu = Gpu::kDouble, .connected = false}, [](Rank& self) {
    Payload buffer(kLongBytes, Kind::kDouble);
    for (int turn = 0; turn < 40; ++turn) {
      self.connect();
      wpl_channel_options end{};
      end.struct_bytes = sizeof end;
      end.flags = self.rank() == 0 ? WPL_CHANNEL_SEND : WPL_CHANNEL_RECV;
      end.peer = self.peer();
      end.data = buffer.data();
      end.bytes = buffer.size();
      wpl_channel* channel = nullptr;
      expect_ok(wpl_channels_create(self.handle(), &end, 1, WPL_DEFAULT_TIMEOUT, &channel));
      const Region region(buffer, {.context = self.context()});
      wpl_window* window = nullptr;
      expect_ok(wpl_window_create(self.handle(), region.handle(), WPL_DEFAULT_TIMEOUT, &window));
      wpl_device_window handle{};
      expect_ok(wpl_window_device_handle(window, WPL_DEVICE_VERSION, &handle));
      self.sync();
      self.comm().close();
      self.sync();
    }
  });
}

TEST_P(StreamLifetimes, OfAChannelEndAReceiveThatWasNeverWaitedFor) {
  on_one_transport([](Stage& stage) {
    Payload buffer(kLongBytes, stage.gpu);
    std::optional<Channel> channel = stage.one_way(buffer);
    if (stage.is_first()) {
      buffer.fill(1);
      stage.self.await_signal(1);
      stage.fire(From::kStream, *channel);
      stage.finish_badly(WPL_ERR_PEER_LOST, {"destroyed the channel"});
    } else {
      Group(stage.comm).fire(*channel).start(stage.app_stream.handle());
      channel.reset();
      wpl_port_status(stage.comm.handle(), WPL_PORT_CLEAR);
      stage.self.signal(0);
    }
    stage.self.sync();
    stage.is_first() ? buffer.expect(1) : buffer.expect_blank();
  });
}

}  // namespace
}  // namespace suite
