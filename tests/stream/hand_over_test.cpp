// The hand-over of tag matching between the hosts and the GPUs, while a rank cannot reach its GPU,
// and while a pair's FIFOs are being made.
#include "base/bytes.hpp"
#include "harness/requests.hpp"
#include "stream/fifos.hpp"

namespace suite {
namespace {

using wpl::OffloadStep;
using wpl::on_gpu::Gate;
using wpl::on_gpu::Word;

class StreamHandOver : public FifoTest {
 protected:
  /// Sits in cudaFree behind a kernel that is not the library's, while another thread runs `wait`.
  /// That kernel ends when `wait` returns, or else after so long that the test fails.
  static void block_driver_during(Stage& stage, const std::function<void()>& wait) {
    const wpl::Pool::Lease lease = wpl::Port::of(inner_comm(stage)).pinned_memory().take(8);
    const std::atomic_ref released(*lease.as<std::uint64_t>());
    released = 0;
    stage.app_stream.launch({.kind = Act::kSleep,
                             .team = Act::kThread,
                             .value = 10'000'000'000,
                             .counter = lease.as<std::uint64_t>()});
    const std::jthread other([&] {
      std::this_thread::sleep_for(100ms);
      wait();
      released = 1;
    });
    stage.app_stream.risk(AppStream::Hazard::kFree);
    EXPECT_EQ(released, 1) << "nothing advanced while the driver was blocked";
  }

  static const wpl::on_gpu::PeerEntry* entry_of(Stage& stage) {
    return wpl::Port::of(inner_comm(stage)).handle().peers + stage.peer;
  }

  static Word load(Stage& stage, const Word* on_gpu) {
    Word word = 0;
    memory(stage.gpu).read(
        std::as_writable_bytes(std::span(const_cast<Word*>(on_gpu), 1)),
        [&](std::span<std::byte> image) { std::memcpy(&word, image.data(), sizeof word); });
    return word;
  }

  /// How often the gate for this rank's sends has opened.
  static Word count_openings(Stage& stage) {
    return Gate::epoch_in(load(stage, &entry_of(stage)->sends.state));
  }

  static void await_pair(Stage& stage) {
    sleep_until([&] { return load(stage, &entry_of(stage)->shape) != 0; });
    stage.self.sync();
    std::this_thread::sleep_for(100ms);
  }

  /// Sends harmless frames until one has to wait. The peer must not be taking any.
  static void fill_link(Stage& stage) {
    wpl::Comm& comm = inner_comm(stage);
    const wpl::Comm::Lock comm_lock(comm);
    while (comm.outbox().empty()) {
      comm.sender().send_in_order(stage.peer, {OffloadStep::kSendsOnGpu});
    }
  }

  /// For the receiver: takes no frame between its signal and the sender's.
  static void hold_up_host(Stage& stage) {
    const wpl::Comm::Lock comm_lock(inner_comm(stage));
    stage.self.signal(0);
    stage.self.await_signal(0);
  }

  static void move_all(Stage& stage, From from, std::span<Payload> payloads, Tag tag) {
    for (Payload& payload : payloads) {
      move(stage, from, payload, tag);
    }
    stage.finish_well();
  }
};
SUITE_ON_PROCESS_STAGES(StreamHandOver);

TEST_P(StreamHandOver, LeavesTheLinkFreeWhileTheReceiversDriverIsBlocked) {
  on_one_transport([](Stage& stage) {
    const Place place(stage.self, 8, Kind::kHost, false);
    Window window(stage.comm, place.region());
    std::uint64_t additions = 0;
    for (const bool overfills : {false, true}) {
      const Step step(stage.self, overfills ? "a send returns" : "the host sends");
      open_gates(stage);
      std::vector<std::size_t> sizes{8, 0, kEagerBytes, 20001};
      sizes.resize(overfills ? 40 : sizes.size(), 24);
      std::vector<Payload> payloads = payloads_for(stage, sizes);
      Payload of_host = stage.is_first() ? Payload::of(99, 8) : Payload(8);
      if (stage.is_first()) {
        stage.self.await_signal(1);
        move_all(stage, From::kStream, payloads, 3);
        stage.comm.send(of_host, 1, 3);
        EXPECT_EQ(window.fetch_add(1, 1, 0), additions++);
        stage.comm.barrier();
        stage.self.signal(1);
      } else {
        Request barrier = stage.comm.start(warpline::barrier());
        block_driver_during(stage, [&] {
          stage.self.signal(0);
          stage.self.await_signal(0);
        });
        barrier.wait();
        move_all(stage, overfills ? From::kStream : From::kHost, payloads, 3);
        stage.comm.recv(of_host, 0, 3);
        EXPECT_FALSE(stage.comm.try_probe(0, kAnyTag));
      }
      expect_all(payloads);
      of_host.expect(99);
      stage.self.sync();
    }
  });
}

// The sender's host is held up, so that its messages go to the FIFO after the receiver has looked.
TEST_P(StreamHandOver, EndsTheReceivesThatAHostPostedBeforeItsDriverWasBlocked) {
  on_one_transport([](Stage& stage) {
    const std::vector<std::size_t> sizes{8, kEagerBytes, kLongBytes, 0, 100};
    open_gates(stage);
    if (stage.is_first()) {
      std::vector<Payload> payloads = payloads_for(stage, sizes);
      Group group(stage.comm);
      for (Payload& payload : payloads) {
        group.send(payload, 1, 3);
      }
      group.prepare();
      const AppStream::Graph graph =
          stage.app_stream.capture([&] { group.enqueue(stage.app_stream.handle()); });
      {
        const wpl::Comm::Lock comm_lock(inner_comm(stage));
        stage.self.sync();
        stage.self.await_signal(1);
        graph();
        std::this_thread::sleep_for(100ms);
      }
      stage.finish_well();
      return stage.self.signal(1);
    }
    std::vector<Payload> payloads;
    std::vector<wpl_request*> requests(sizes.size());
    stage.self.sync();
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      expect_ok(wpl_irecv(stage.comm.handle(), payloads.emplace_back(sizes[i]).data(), sizes[i], 0,
                          3, nullptr, &requests[i]));
    }
    block_driver_during(stage, [&] {
      stage.self.signal(0);
      stage.self.await_signal(0);
      std::ranges::for_each(requests, stay_away_until_ended);
    });
    for (wpl_request*& request : requests) {
      expect_ok(wpl_wait(&request, 0, nullptr));
    }
    expect_all(payloads);
  });
}

// Rank 0's kernel starts the operation only once that rank is in cudaFree. Rank 1's end is the
// host's, and cannot end before it is matched.
TEST_P(StreamHandOver, StartsWhatAKernelHasLeftWhileTheDriverIsBlocked) {
  struct Case {
    const char* name;
    bool sends;
    std::optional<Act::Kind> in_kernel = {};
  };
  for (const Case& each :
       {Case{"group's sends", true}, Case{"group's receives", false},
        Case{"isend", true, Act::kStartSend}, Case{"irecv", false, Act::kStartRecv},
        Case{"unpaired channel", true, Act::kStartFire}}) {
    on_one_transport([&](Stage& stage) {
      const Step step(stage.self, each.name);
      const std::size_t count = each.in_kernel ? 1 : 2 * TestStreams::kSms;
      open_gates(stage);
      if (!stage.is_first()) {
        stage.self.await_signal(0);
        for (std::size_t i = 0; i < count; ++i) {
          Payload own = each.sends ? Payload(8) : Payload::of(1, 8);
          each.sends ? void(stage.comm.recv(own, 0, 3))
                     : stage.comm.send(own, 0, 3, {.protocol = Protocol::kDirect});
          own.expect(1);
        }
        return stage.self.signal(0);
      }
      Payload buffer = each.sends ? Payload::of(1, 8, stage.gpu) : Payload(8, stage.gpu);
      Channel channel(stage.comm, End::send(buffer, 1, 3).unpaired());
      Group group(stage.comm);
      for (std::size_t i = 0; i < count; ++i) {
        each.sends ? group.send(buffer, 1, 3) : group.recv(buffer, 1, 3);
      }
      group.prepare();
      Act act = stage.message(each.in_kernel.value_or(Act::kCopy), buffer, 3);
      act.port = device_handle(stage.comm);
      act.channel = device_handle(channel);
      stage.app_stream.launch({.kind = Act::kSleep, .value = 50'000'000});
      each.in_kernel ? stage.app_stream.launch(act) : group.start(stage.app_stream.handle());
      block_driver_during(stage, [&] {
        stage.self.signal(1);
        stage.self.await_signal(1);
      });
      if (!each.in_kernel) {
        group.wait(stage.app_stream.handle());
        stage.finish_well();
        buffer.expect(1);
      }
    });
  }
}

// The receiver's host is held up, so that its gate stays open after the sender has read the FIFO.
TEST_P(StreamHandOver, DropsAForwardedMessageThatTheGpuHasReceivedMeanwhile) {
  on_one_transport([](Stage& stage) {
    open_gates(stage);
    std::vector<Payload> payloads = payloads_for(stage, {8, 8, 8, 8});
    Payload of_host = stage.is_first() ? Payload::of(99, 8) : Payload(8);
    if (stage.is_first()) {
      stage.self.sync();
      for (std::size_t i = 0; i < payloads.size(); ++i) {
        move(stage, From::kStream, payloads[i], i);
      }
      stage.finish_well();
      stage.comm.send(of_host, 1, 4);
      stage.self.signal(1);
    } else {
      const AppStream::Graph graph = stage.app_stream.capture([&] {
        move(stage, From::kStream, payloads[2], 2);
        move(stage, From::kStream, payloads[0], 0);
      });
      {
        const wpl::Comm::Lock comm_lock(inner_comm(stage));
        stage.self.sync();
        stage.self.await_signal(0);
        graph();
        stage.app_stream.synchronize();
      }
      stage.finish_well();
      EXPECT_EQ(stage.comm.recv(payloads[1], 0, kAnyTag).tag, 1U);
      EXPECT_EQ(stage.comm.recv(payloads[3], 0, kAnyTag).tag, 3U);
      EXPECT_EQ(stage.comm.recv(of_host, 0, kAnyTag).tag, 4U);
      EXPECT_FALSE(stage.comm.try_probe(0, kAnyTag));
    }
    expect_all(payloads);
  });
}

TEST_P(StreamHandOver, ForwardsInOrderBehindASendThatWaitsForTheLink) {
  on_one_transport([](Stage& stage) {
    open_gates(stage);
    std::vector<Payload> payloads = payloads_for(stage, {8, kLongBytes, kEagerBytes, 0, 100});
    Payload of_host = stage.is_first() ? Payload::of(99, 8) : Payload(8);
    Group group(stage.comm);
    if (stage.is_first()) {
      for (Payload& payload : payloads) {
        group.send(payload, 1, 3);
      }
      group.prepare();
      stage.self.await_signal(1);
      fill_link(stage);
      const Word* const left = &entry_of(stage)->sends.left;
      const Word before = load(stage, left);
      group.enqueue(stage.app_stream.handle());
      sleep_until([&] { return load(stage, left) == before + payloads.size() - 1; });
      stage.send(From::kHost, of_host, 3);
      stage.self.signal(1);
      stage.finish_well();
    } else {
      hold_up_host(stage);
      stage.self.progress_for(50ms);  // Only the frames bring the messages.
      move_all(stage, From::kHost, payloads, 3);
      stage.comm.recv(of_host, 0, 3);
    }
    expect_all(payloads);
    of_host.expect(99);
    stage.self.sync();
  });
}

TEST_P(StreamHandOver, LosesNothingIfTheSenderClosesBeforeItsFramesFindRoom) {
  on_one_transport([](Stage& stage) {
    open_gates(stage);
    std::vector<Payload> payloads = payloads_for(stage, {8, kEagerBytes, 0});
    if (stage.is_first()) {
      stage.self.await_signal(1);
      move_all(stage, From::kStream, payloads, 3);
      fill_link(stage);
      stage.self.close();
      return stage.self.signal(1);
    }
    hold_up_host(stage);
    move_all(stage, From::kStream, payloads, 3);
    expect_all(payloads);
  });
}

// The sender leaves after it has announced its long send, and before that send's RTS has gone.
TEST_P(StreamHandOver, LosesNothingBehindASendThatWasNeverResent) {
  on_one_transport([](Stage& stage) {
    open_gates(stage);
    std::vector<Payload> payloads = payloads_for(stage, {kLongBytes, 8});
    if (stage.is_first()) {
      const Gate& gate = entry_of(stage)->sends;
      const Word first = load(stage, &gate.state) >> Gate::kTicketShift;
      const Word before = load(stage, &gate.left);
      Group group(stage.comm);
      group.send(payloads[0], 1, 3).send(payloads[1], 1, 3).enqueue(stage.app_stream.handle());
      sleep_until([&] { return load(stage, &gate.left) == before + 1; });
      {
        const wpl::Comm::Lock comm_lock(inner_comm(stage));
        inner_comm(stage).sender().send_in_order(1, {OffloadStep::kResent, first});
      }
      stage.self.await_signal(1);
      stage.comm.abort();
      stage.finish();
      return stage.self.signal(1);
    }
    sleep_until([&] { return !wpl::Port::of(inner_comm(stage)).peers().is_open(false, 0); });
    stage.self.signal(0);
    stage.self.await_signal(0);
    expect_refusal([&] { stage.comm.recv(payloads[0], 0, 3); }, WPL_ERR_PEER_LOST, {"rank 0"});
    stage.comm.recv(payloads[1], 0, 3);
    payloads[1].expect(2);
  });
}

TEST_P(StreamHandOver, GivesEachMessageOnceIfTheSenderDiesBetweenTwoFrames) {
  constexpr Tag kTag = 3;
  // Before the frames come, the receiver has done nothing, or its GPU has received the messages and
  // it has read its ring, or it has evicted them itself.
  for (const std::optional<From> earlier :
       {std::optional<From>(), {From::kStream}, {From::kHost}}) {
    Job job = GetParam().job();
    job.victims = {0};
    run(job, [&](Rank& self) {
      const std::unique_ptr<AppStream> app_stream = AppStream::make();
      self.reconnect(transports().front().settings() + kBounded);
      Stage stage(self, *app_stream, GetParam().gpu == Gpu::kCuda ? Kind::kCuda : Kind::kDouble,
                  transports().front());
      open_gates(stage);
      std::vector<Payload> payloads = payloads_for(stage, {8, 8, 8});
      if (stage.is_first()) {
        const Word first = load(stage, &entry_of(stage)->sends.state) >> Gate::kTicketShift;
        move_all(stage, From::kStream, payloads, kTag);
        const wpl::Comm::Lock comm_lock(inner_comm(stage));
        self.signal(1);
        self.await_signal(1);
        wpl::Sender& sender = inner_comm(stage).sender();
        sender.send_in_order(1, {OffloadStep::kForwardedTag, first}, wpl::bytes_of(kTag));
        sender.send_in_order(1, {OffloadStep::kForwarded, first}, pattern(1, 8));
        sender.send_in_order(1, {OffloadStep::kForwardedTag, first + 1}, wpl::bytes_of(kTag));
        die();
      }
      self.await_signal(0);
      Payload unused(8);
      std::optional<Request> last;
      if (earlier) {
        move_all(stage, *earlier, payloads, kTag);
        last = stage.comm.irecv(unused, 0, kTag);
      }
      self.signal(0);
      self.await_death(0);
      if (!earlier) {
        move_all(stage, From::kHost, payloads, kTag);
      }
      expect_all(payloads);
      EXPECT_THROW(last ? last->wait() : stage.comm.recv(unused, 0, kTag), warpline::Error);
      unused.expect_blank();
    });
  }
}

TEST_P(StreamHandOver, DisconnectsAPeerThatSendsFalseFrames) {
  struct Frame {
    OffloadStep step;
    std::vector<Tag> payload = {};
  };
  struct Case {
    const char* complaint;
    std::vector<Frame> frames;
    std::uint64_t rounds = 1;
  };
  const std::vector<Case> cases{
      {"without its tag", {{OffloadStep::kForwarded}}},
      {"too short", {{OffloadStep::kForwardedTag}}},
      {"wildcard", {{OffloadStep::kForwardedTag, {kAnyTag}}, {OffloadStep::kForwarded}}},
      {"than a FIFO holds",
       {{OffloadStep::kForwardedTag, {1}}, {OffloadStep::kForwarded}},
       wpl::on_gpu::kFifoSlots + 1},
      {"not in use", {{OffloadStep::kClosed}, {OffloadStep::kForwardedTag, {1}}}},
  };
  for (const Case& each : cases) {
    on_one_transport([&](Stage& stage) {
      const Step step(stage.self, each.complaint);
      open_gates(stage);
      if (!stage.is_first()) {
        stage.self.sync();
        return expect_status(wpl_recv(stage.comm.handle(), nullptr, 0, 0, 0, nullptr, nullptr),
                             WPL_ERR_PROTOCOL, {each.complaint});
      }
      const wpl::Comm::Lock comm_lock(inner_comm(stage));
      stage.self.sync();
      for (std::uint64_t round = 0; round < each.rounds; ++round) {
        for (const Frame& frame : each.frames) {
          inner_comm(stage).sender().send_in_order(1, {frame.step, (Word{1} << 47) + round},
                                                   std::as_bytes(std::span(frame.payload)));
        }
      }
    });
  }
}

TEST_P(StreamHandOver, LeavesAKernelThatIsOlderThanItsFifoToTheProxy) {
  on_one_transport([](Stage& stage) {
    std::vector<Payload> payloads = payloads_for(stage, {8, 8, 8, 8});
    const std::unique_ptr<AppStream> second = AppStream::make();
    Stage beside(stage.self, *second, stage.gpu, stage.transport);
    Group group(stage.comm);
    for (std::size_t i = 0; i < 2; ++i) {
      stage.is_first() ? group.send(payloads[i], 1, i) : group.recv(payloads[i], 0, i);
    }
    group.prepare();
    const AppStream::Graph graph =
        stage.app_stream.capture([&] { group.enqueue(stage.app_stream.handle()); });
    if (stage.gpu == Kind::kDouble) {
      TestAccelerator::current().forbid_late_memory(true);
    }
    // The receiver's kernel gets its first message, and waits for its second.
    stage.is_first() ? move_all(stage, From::kStream, {&payloads[0], 1}, 0) : graph();
    await_pair(stage);
    for (Payload& payload : std::span(payloads).subspan(2)) {
      std::this_thread::sleep_for(stage.is_first() ? 50ms : 0ms);
      move_all(beside, From::kStream, {&payload, 1}, 2);
    }
    if (stage.is_first()) {
      move(stage, From::kStream, payloads[1], 1);
    }
    stage.finish_well();
    expect_all(payloads);
    EXPECT_EQ(count_openings(stage), 0U);
    for (int replay = 0; replay < 3; ++replay) {
      stage.self.sync();
      std::this_thread::sleep_for(stage.is_first() ? 100ms : 0ms);
      graph();
      stage.finish_well();
    }
    expect_all(payloads);
    EXPECT_TRUE(wpl::Port::of(inner_comm(stage)).peers().is_open(stage.is_first(), stage.peer));
    EXPECT_EQ(count_openings(stage), stage.is_first() ? 1U : 0U);
  });
}

}  // namespace
}  // namespace suite
