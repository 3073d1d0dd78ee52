// With WPL_COMM_HOLD_ON_FAILURE, no later work of a stream sees what a failed operation has left.
#include <thread>

#include "stream/stage.hpp"

namespace suite {
namespace {

class HeldStreams : public StageTest {
 protected:
  using Enqueue = std::function<void(warpline::Comm& comm, wpl_stream stream)>;

  /// The flag comes from the parent, so this tests its inheritance too.
  static warpline::Comm make_holding_comm(Stage& stage) {
    warpline::Comm whole =
        warpline::Comm::from_id(stage.self.agree_on_id(), stage.self.rank(), stage.self.size(),
                                {.context = stage.self.context(), .hold_on_failure = true});
    warpline::Comm part = whole.split(0, 0).value();
    part.open_port();
    return part;
  }

  /// Both ranks run `enqueue` a few times, and then only the first does, while the other leaves.
  static void expect_hold(Stage& stage, bool in_graph, const Enqueue& enqueue) {
    warpline::Comm comm = make_holding_comm(stage);
    const auto launch = [&] { enqueue(comm, stage.app_stream.handle()); };
    const AppStream::Graph step = in_graph ? stage.app_stream.capture(launch) : launch;
    for (int i = 0; i < 3; ++i) {
      step();
      stage.app_stream.synchronize();
    }
    stage.self.sync();
    if (stage.is_first()) {
      step();
    }
    stage.self.sync();
    if (stage.is_first()) {
      while (wpl_port_status(comm.handle(), WPL_PORT_CLEAR) != WPL_ERR_PEER_LOST) {
        std::this_thread::sleep_for(1ms);
      }
      std::this_thread::sleep_for(30ms);
      EXPECT_FALSE(stage.app_stream.is_idle());
    } else {
      comm.abort();
    }
    stage.self.sync();
    comm.abort();
    stage.app_stream.synchronize();
    static_cast<void>(wpl_port_status(comm.handle(), WPL_PORT_CLEAR));
    stage.self.sync();
  }
};
SUITE_ON_PROCESS_STAGES(HeldStreams);

TEST_P(HeldStreams, StayHeldAfterACollectiveUntilTheAbort) {
  on_one_transport([](Stage& stage) {
    OnGpu<float> values(stage.gpu, kMiB);
    for (const std::size_t count : {std::size_t{1}, 64 * kKiB, kMiB}) {
      const Step step(stage.self, fmt::format("{} elements", count));
      expect_hold(stage, count == 1, [&](warpline::Comm& comm, wpl_stream stream) {
        warpline::Stream(comm, stream).run(warpline::allreduce(std::span(values.at(), count)));
      });
    }
  });
}

TEST_P(HeldStreams, StayHeldAfterMessagesUntilTheAbort) {
  on_one_transport([](Stage& stage) {
    Payload out(kLongBytes, stage.gpu);
    Payload in(kLongBytes, stage.gpu);
    const std::span<std::byte> all_out = out;
    const std::span<std::byte> all_in = in;
    // These take the arguments, a table, the proxy's ring, and a list on the host.
    for (const std::size_t pairs : {1, 20, 100, 600}) {
      const Step step(stage.self, fmt::format("{} pairs", pairs));
      const std::size_t bytes = pairs == 1 ? kLongBytes : 8;
      expect_hold(stage, pairs == 20, [&](warpline::Comm& comm, wpl_stream stream) {
        warpline::Batch batch(comm, stream);
        for (std::size_t i = 0; i < pairs; ++i) {
          batch.recv(all_in.subspan(i * bytes, bytes), stage.peer, i);
          batch.send(all_out.subspan(i * bytes, bytes), stage.peer, i);
        }
        batch.enqueue();
      });
    }
  });
}

TEST_P(HeldStreams, ReportARefusedCollectiveToThePortToo) {
  on_one_transport([](Stage& stage) {
    warpline::Comm comm = make_holding_comm(stage);
    expect_status(wpl_collective_enqueue(comm.handle(), nullptr, stage.app_stream.handle()),
                  WPL_ERR_INVALID);
    while (wpl_port_status(comm.handle(), WPL_PORT_CLEAR) == WPL_OK) {
      std::this_thread::sleep_for(1ms);
    }
    EXPECT_FALSE(stage.app_stream.is_idle());
    stage.self.sync();
    comm.abort();
    stage.app_stream.synchronize();
  });
}

TEST_P(HeldStreams, NameARefusedCollectiveAndCanLeaveItOut) {
  on_one_transport([](Stage& stage) {
    warpline::Comm comm = make_holding_comm(stage);
    wpl_collective refused{};
    refused.struct_bytes = sizeof refused;
    refused.kind = WPL_COLLECTIVE_BROADCAST;
    refused.root = 2;
    expect_status(wpl_collective_enqueue(comm.handle(), &refused, stage.app_stream.handle()),
                  WPL_ERR_INVALID);
    sleep_until([&] { return wpl_port_status(comm.handle(), 0) != WPL_OK; });
    expect_invalid(wpl_port_status(comm.handle(), 0), {"broadcast: "});
    expect_ok(wpl_port_status(comm.handle(), WPL_PORT_SKIP_REFUSED));
    stage.self.sync();
    comm.abort();
    stage.app_stream.synchronize();
  });
}

TEST_P(HeldStreams, SendNothingMoreOnceTheyAreReleased) {
  on_one_transport([](Stage& stage) {
    Payload buffer(8, stage.gpu);
    OnGpu<std::uint64_t> word(stage.gpu, 1);
    word.set(0);
    for (const bool aborts : {true, false}) {
      warpline::Comm comm = make_holding_comm(stage);
      warpline::Stream stream(comm, stage.app_stream.handle());
      const auto pass = [&](const StreamOptions& options = {}) {
        stage.is_first() ? stream.send(buffer, 1, 0, options) : stream.recv(buffer, 0, 0, options);
      };
      for (int i = 0; i < 30; ++i) {  // These open the FIFO.
        pass();
        stage.app_stream.synchronize();
        std::this_thread::sleep_for(1ms);
      }
      stage.self.sync();
      if (stage.is_first()) {
        stream.wait_word(word.at(), 1, stage.peer, {.timeout = 200ms});
      }
      pass(stage.noted());
      while (wpl_port_status(comm.handle(), WPL_PORT_CLEAR) == WPL_OK) {
        std::this_thread::sleep_for(1ms);
      }
      if (stage.is_first() && !aborts) {
        expect_refusal([&] { comm.close(); }, WPL_ERR_ABORTED, {"send to rank 1"});
      } else {
        comm.abort();
      }
      EXPECT_EQ(stage.finish().at(0).status,
                stage.is_first() ? WPL_ERR_ABORTED : WPL_ERR_PEER_LOST);
    }
  });
}

TEST_P(HeldStreams, AreReleasedByClosing) {
  on_one_transport([](Stage& stage) {
    OnGpu<std::uint64_t> word(stage.gpu, 1);
    word.set(0);
    warpline::Comm comm = make_holding_comm(stage);
    warpline::Stream(comm, stage.app_stream.handle())
        .wait_word(word.at(), 1, stage.peer, {.timeout = 1ms});
    while (wpl_port_status(comm.handle(), WPL_PORT_CLEAR) != WPL_ERR_TIMEOUT) {
      std::this_thread::sleep_for(1ms);
    }
    std::this_thread::sleep_for(30ms);
    EXPECT_FALSE(stage.app_stream.is_idle());
    stage.self.sync();
    comm.close();
    stage.app_stream.synchronize();
  });
}

}  // namespace
}  // namespace suite
