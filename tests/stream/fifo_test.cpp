// Tagged messages that the GPUs match themselves, and the hand-over between them and the host.
#include <csignal>
#include <random>

#include "stream/fifos.hpp"

namespace suite {
namespace {

class StreamFifos : public FifoTest {};
SUITE_ON_PROCESS_STAGES(StreamFifos);

TEST_P(StreamFifos, CarryEveryLengthAndAlignmentWithNoHost) {
  on_one_transport([](Stage& stage) {
    open_gates(stage);
    std::uint64_t number = 0;
    for (const From from : {From::kStream, From::kBlock, From::kWarp, From::kThread}) {
      for (const std::size_t bytes : {0UL, 1UL, 8UL, 12UL, 61UL, 512UL, 8 * kKiB + 4, kEagerBytes,
                                      kEagerBytes + 1, kLongBytes, 21 * kMiB + 16}) {
        const bool is_for_real_block = from == From::kBlock && stage.gpu == Kind::kCuda;
        if (from != From::kStream && !is_for_real_block && bytes > 512) {
          continue;
        }
        const Step step(stage.self, fmt::format("{} B from a {}", bytes, name(from)));
        ++number;
        Payload buffer(bytes, stage.gpu, stage.is_first() ? number % 3 * 4 : number % 5);
        stage.is_first() ? buffer.fill(number) : buffer.blank();
        // Every other time, the peer's end is a stream's.
        const From mine = (number + stage.self.rank()) % 4 == 0 ? From::kStream : from;
        run_without_host(stage, [&] { move(stage, mine, buffer, number << 40); });
        buffer.expect(number);
      }
    }
  });
}

TEST_P(StreamFifos, ReportTheLengthOfAMessageThatIsShorterThanItsBuffer) {
  on_one_transport([](Stage& stage) {
    open_gates(stage);
    for (const std::size_t bytes : {5UL, kLongBytes}) {
      Payload buffer(stage.is_first() ? bytes : kMiB, stage.gpu);
      stage.is_first() ? buffer.fill(1) : buffer.blank();
      move(stage, From::kStream, buffer, 9);
      const DeviceCompletion result = stage.finish_well().at(0);
      EXPECT_EQ(std::tuple(result.peer, result.tag, result.bytes, result.message_bytes),
                std::tuple(stage.peer, 9U, bytes, bytes));
      buffer.expect_part(1, bytes);
      EXPECT_TRUE(are_gates_open(stage));
    }
  });
}

TEST_P(StreamFifos, MatchTagsOutOfOrderAndGoRoundTheRing) {
  on_one_transport([](Stage& stage) {
    open_gates(stage);
    constexpr std::size_t kCount = 23;
    for (int lap = 0; lap < 5; ++lap) {
      std::vector<Payload> payloads = payloads_for(stage, std::vector(kCount, 100UL));
      run_without_host(stage, [&] {
        for (std::size_t i = 0; i < kCount; ++i) {
          const std::size_t which = stage.is_first() ? i : (kCount - 1 + i * 7) % kCount;
          move(stage, From::kStream, payloads[which], which);
        }
      });
      expect_all(payloads);
    }
  });
}

TEST_P(StreamFifos, KeepAGroupsOrderWithinATag) {
  on_one_transport([](Stage& stage) {
    for (int round = 0; round < 4; ++round) {
      const bool is_open = round % 2 != 0;
      std::vector<std::size_t> sizes{kLongBytes, 8, 70000, 0, kLongBytes, 16, kEagerBytes};
      sizes.resize(round < 2 ? sizes.size() : 3);  // A few messages get more helpers.
      std::vector<Payload> payloads = payloads_for(stage, sizes);
      Group group(stage.comm);
      for (std::size_t i = 0; i < sizes.size(); ++i) {
        stage.is_first() ? group.send(payloads[i], 1, i % 2) : group.recv(payloads[i], 0, i % 2);
      }
      group.prepare();
      if (is_open) {
        open_gates(stage);
        run_without_host(stage, [&] { group.enqueue(stage.app_stream.handle()); });
      }
      stage.comm.send(std::span<std::byte>(), stage.peer, 9);  // This closes the gates,
      stage.comm.recv(std::span<std::byte>(), stage.peer, 9);
      for (int i = 0; i < 20; ++i) {  // and they open at some point of these.
        group.enqueue(stage.app_stream.handle());
      }
      stage.finish_well();
      expect_all(payloads);
      stage.self.sync();
    }
  });
}

TEST_P(StreamFifos, CarryALongMessageWhoseOtherEndComesAfterItsHelpersHaveLeft) {
  on_one_transport([](Stage& stage) {
    open_gates(stage);
    for (const int late : {0, 1}) {
      std::vector<Payload> payloads = payloads_for(stage, {3 * kMiB + 1});
      run_without_host(stage, [&] {
        stage.app_stream.launch(
            {.kind = Act::kSleep, .value = stage.self.rank() == late ? 200'000'000U : 0U});
        move(stage, From::kStream, payloads[0], 0);
      });
      expect_all(payloads);
    }
  });
}

TEST_P(StreamFifos, CarryLongMessagesWhoseHelpersFindNoRoom) {
  if (GetParam().gpu == Gpu::kCuda) {
    GTEST_SKIP() << "needs the test accelerator, which can say how many blocks run at once";
  }
  on_one_transport([](Stage& stage) {
    open_gates(stage);
    Payload out = Payload::of(stage.self.rank(), 9 * kMiB, stage.gpu);
    Payload in(9 * kMiB, stage.gpu);
    Group exchange(stage.comm);
    exchange.recv(in, stage.peer, 0).send(out, stage.peer, 0).prepare();
    TestAccelerator::current().streams().leave_room_for(3);
    run_without_host(stage, [&] { exchange.enqueue(stage.app_stream.handle()); });
    in.expect(stage.peer);
  });
}

TEST_P(StreamFifos, KeepAGroupsWaitingReceivesAheadOfALaterOneOfTheHosts) {
  on_one_transport([](Stage& stage) {
    open_gates(stage);
    std::vector<Payload> payloads = payloads_for(stage, {8, 8, 8});
    Group group(stage.comm);
    if (!stage.is_first()) {
      group.recv(payloads[0], 0, 0).recv(payloads[1], 0, 0).enqueue(stage.app_stream.handle());
      std::this_thread::sleep_for(200ms);
      move(stage, From::kHost, payloads[2], 0);
    }
    stage.self.sync();
    for (std::size_t i = 0; stage.is_first() && i < payloads.size(); ++i) {
      move(stage, From::kStream, payloads[i], 0);
    }
    stage.finish_well();
    expect_all(payloads);
  });
}

TEST_P(StreamFifos, ShowAProbeThatDoesNotWaitAMessageWhoseSendHasEnded) {
  on_one_transport([](Stage& stage) {
    open_gates(stage);
    std::vector<Payload> payloads = payloads_for(stage, {8});
    if (stage.is_first()) {
      move(stage, From::kStream, payloads[0], 6);
      stage.finish_well();
    }
    stage.self.sync();
    EXPECT_EQ(stage.comm.try_probe(stage.peer, 6).has_value(), !stage.is_first());
  });
}

TEST_P(StreamFifos, FailAShortSendToALostPeerWhileTheGateCannotBeClosed) {
  on_one_transport([](Stage& stage) {
    open_gates(stage);
    std::vector<Payload> payloads = payloads_for(stage, {8});
    const AppStream::Graph graph = stage.app_stream.capture([&] {
      stage.app_stream.launch({.kind = Act::kSleep, .value = 300'000'000});
      stage.send(From::kStream, payloads[0], 0);
    });
    if (!stage.is_first()) {
      stage.self.await_signal(0);
      std::this_thread::sleep_for(100ms);
      return stage.comm.abort("bored");
    }
    graph();
    stage.self.signal(1);
    stage.app_stream.risk(AppStream::Hazard::kFree);
    stage.finish_badly(WPL_ERR_PEER_LOST, {"bored"});
  });
}

TEST_P(StreamFifos, LetMoreShortSendsEndThanTheRingHolds) {
  on_one_transport([](Stage& stage) {
    for (const From receiver : {From::kStream, From::kHost}) {
      open_gates(stage);
      std::vector<Payload> payloads = payloads_for(stage, std::vector(60, 24UL));
      for (const bool sends : {true, false}) {
        for (std::size_t i = 0; stage.is_first() == sends && i < payloads.size(); ++i) {
          move(stage, sends ? From::kStream : receiver, payloads[i], 3);
        }
        stage.finish_well();
        stage.self.sync();
      }
      expect_all(payloads);
    }
  });
}

TEST_P(StreamFifos, GiveWhatTheyHoldToWildcardsAndProbesInOrder) {
  on_one_transport([](Stage& stage) {
    const std::vector<std::size_t> sizes{8, kLongBytes, 0, kEagerBytes, 70000, 13};
    for (const int way : {0, 1, 2, 3}) {
      const Step step(stage.self, fmt::format("way {}", way));
      open_gates(stage);
      std::vector<Payload> payloads = payloads_for(stage, sizes);
      Group group(stage.comm);
      for (std::size_t i = 0; stage.is_first() && i < sizes.size(); ++i) {
        group.send(payloads[i], 1, 10 + i);
      }
      group.enqueue(stage.app_stream.handle());
      std::this_thread::sleep_for(20ms);
      stage.self.sync();
      for (std::size_t i = 0; !stage.is_first() && i < sizes.size(); ++i) {
        if (way == 0) {
          EXPECT_EQ(stage.comm.recv(payloads[i], kAnySource, kAnyTag).tag, 10 + i);
        } else if (way == 1) {
          EXPECT_EQ(stage.comm.probe(0, kAnyTag).tag, 10 + i);
          stage.stream.recv(payloads[i], 0, 10 + i);
          stage.finish_well();
        } else {
          stage.stream.recv(payloads[i], way == 2 ? kAnySource : 0, way == 2 ? 10 + i : kAnyTag);
        }
      }
      stage.finish_well();
      expect_all(payloads);
      stage.self.sync();
    }
  });
}

TEST_P(StreamFifos, AreNotOvertakenByTheHostNorOvertakeWhatAKernelHasStarted) {
  on_one_transport([](Stage& stage) {
    for (int round = 0; round < 6; ++round) {
      open_gates(stage);
      std::vector<Payload> payloads = payloads_for(stage, {8, 8, 8});
      const bool is_mixer = stage.self.rank() == round % 2;
      Group started(stage.comm);
      stage.is_first() ? started.send(payloads[1], 1, 0) : started.recv(payloads[1], 0, 0);
      started.prepare();
      move(stage, From::kStream, payloads[0], 0);
      if (is_mixer && round < 2) {
        stage.finish_well();
        move(stage, From::kHost, payloads[1], 0);
        move(stage, From::kStream, payloads[2], 0);
      } else if (is_mixer) {
        // The proxy cannot close the gate before the next message has come to it.
        const AppStream::Graph graph = stage.app_stream.capture([&] {
          started.start(stage.app_stream.handle());
          move(stage, From::kStream, payloads[2], 0);
          started.wait(stage.app_stream.handle());
        });
        {
          const wpl::Comm::Lock comm_lock(inner_comm(stage));
          graph();
          std::this_thread::sleep_for(50ms);
        }
        stage.app_stream.synchronize();
      } else {
        move(stage, From::kStream, payloads[1], 0);
        move(stage, From::kStream, payloads[2], 0);
      }
      stage.finish_well();
      expect_all(payloads);
      stage.self.sync();
    }
  });
}

TEST_P(StreamFifos, GiveTheNextReceiveAMessageThatTheHostHasPutBack) {
  on_one_transport([](Stage& stage) {
    std::vector<Payload> payloads = payloads_for(stage, {8, 8});
    Payload abandoned(8, stage.gpu);
    std::optional<Request> ended;
    if (stage.is_first()) {
      stage.comm.send(payloads[0], 1, 5);
    } else {
      ended = stage.comm.irecv(abandoned, 0, 5);
    }
    open_gates(stage);
    if (stage.is_first()) {
      move(stage, From::kStream, payloads[1], 5);
    } else {
      ended.reset();
      move(stage, From::kStream, payloads[0], 5);
      move(stage, From::kStream, payloads[1], 5);
    }
    stage.finish_well();
    expect_all(payloads);
  });
}

TEST_P(StreamFifos, ReportTruncationAndDeadlinesAndLoseNothing) {
  on_one_transport([](Stage& stage) {
    for (const std::size_t bytes : {100UL, kLongBytes}) {
      open_gates(stage);
      Payload cut(stage.is_first() ? bytes : bytes / 2, stage.gpu);
      stage.is_first() ? cut.fill(1) : cut.blank();
      move(stage, From::kStream, cut, 1);
      stage.is_first() ? static_cast<void>(stage.finish_well())
                       : stage.finish_badly(WPL_ERR_TRUNCATED, {"rank 0"});
      cut.expect(1);
    }
    for (const From from : {From::kStream, From::kBlock}) {
      for (const int impatient : {0, 1}) {
        open_gates(stage);
        Payload unwanted = Payload::of(7, kLongBytes, stage.gpu);
        std::vector<Payload> payloads = payloads_for(stage, {kLongBytes});
        if (stage.self.rank() == impatient) {
          stage.is_first() ? stage.send(from, unwanted, 2, {.timeout = 10ms})
                           : stage.recv(from, unwanted, 2, {.timeout = 10ms});
          stage.finish_badly(WPL_ERR_TIMEOUT, {"timed out after 10 ms"});
        }
        stage.self.sync();
        move(stage, from, payloads[0], 2);
        stage.finish_well();
        expect_all(payloads);
        unwanted.expect(7);
        stage.self.sync();
      }
    }
  });
}

// With its host held up, the withdrawn send's envelope is still there when the receive comes.
TEST_P(StreamFifos, LetAReceiveGoOnThatHasClaimedAWithdrawnSend) {
  on_one_transport([](Stage& stage) {
    open_gates(stage);
    Payload unwanted = Payload::of(7, kLongBytes, stage.gpu);
    std::vector<Payload> payloads = payloads_for(stage, {kLongBytes});
    if (stage.is_first()) {
      const AppStream::Graph graph = stage.app_stream.capture(
          [&] { stage.stream.send(unwanted, 1, 2, stage.noted({.timeout = 1ms})); });
      wpl::on_gpu::PortControl& control = *wpl::Port::of(inner_comm(stage)).handle().control;
      const auto latest_command = [&] {
        std::uint64_t latest = 0;
        for (std::uint64_t& entry : control.commands) {
          latest = std::max(latest, std::atomic_ref(entry).load());
        }
        return latest;
      };
      {
        const wpl::Comm::Lock comm_lock(inner_comm(stage));
        const std::uint64_t before = latest_command();
        graph();
        // The send goes to its proxy only once it has withdrawn its message.
        sleep_until([&] { return latest_command() != before; });
        stage.self.signal(1);
        stage.self.await_signal(1);
      }
      // The receive is with its host now, and may yet get the message as it is sent again.
      const bool has_gone = stage.finish().at(0).status == WPL_OK;
      static_cast<void>(wpl_port_status(stage.comm.handle(), WPL_PORT_CLEAR));
      if (!stage.self.value_of(0, has_gone)) {
        move(stage, From::kStream, payloads[0], 2);
      }
      stage.finish_well();
    } else {
      stage.self.await_signal(0);
      move(stage, From::kStream, payloads[0], 2);
      sleep_until([&] { return !are_gates_open(stage); });
      stage.self.signal(0);
      const bool has_gone = stage.self.value_of(0, false);
      stage.finish_well();
      payloads[0].expect(has_gone ? 7 : 1);
    }
  });
}

TEST_P(StreamFifos, EndTheirWaitsAndRefuseLaterSendsWhenTheCommIsAborted) {
  on_one_transport([](Stage& stage) {
    open_gates(stage);
    std::vector<Payload> payloads = payloads_for(stage, {kLongBytes, 8});
    stage.send(From::kStream, payloads[0], 1);
    stage.app_stream.launch({.kind = Act::kSleep, .value = 50'000'000});
    stage.send(From::kStream, payloads[1], 2);
    stage.recv(From::kBlock, payloads[1], 3);
    stage.self.sync();
    if (stage.is_first()) {
      stage.comm.abort("bored");
    }
    const wpl_status wanted = stage.is_first() ? WPL_ERR_ABORTED : WPL_ERR_PEER_LOST;
    for (const DeviceCompletion& result : stage.finish()) {
      EXPECT_EQ(result.status, wanted);
    }
    expect_status(wpl_port_status(stage.comm.handle(), WPL_PORT_CLEAR), wanted, {"bored"});
  });
}

TEST_P(StreamFifos, DeliverSendsThatHaveEndedWhateverBecomesOfTheSender) {
  enum class Fate { kCloses, kDies, kStops };
  for (const Fate fate : {Fate::kCloses, Fate::kDies, Fate::kStops}) {
    for (const From receiver : {From::kHost, From::kStream}) {
      Job job = GetParam().job();
      job.victims = fate == Fate::kDies ? decltype(job.victims){0} : job.victims;
      run(job, [&](Rank& self) {
        const std::unique_ptr<AppStream> app_stream = AppStream::make();
        self.reconnect(transports().front().settings() + kBounded);
        Stage stage(self, *app_stream, GetParam().gpu == Gpu::kCuda ? Kind::kCuda : Kind::kDouble,
                    transports().front());
        open_gates(stage);
        std::vector<Payload> payloads = payloads_for(stage, {8, 0, kEagerBytes});
        const auto move_all = [&](From from) {
          for (Payload& payload : payloads) {
            move(stage, from, payload, 4);
          }
          stage.finish_well();
        };
        if (stage.is_first()) {
          move_all(From::kStream);
          fate == Fate::kDies ? die() : fate == Fate::kCloses ? self.close() : void();
          self.signal(1);
          return self.await_signal(1);
        }
        fate == Fate::kDies ? self.await_death(0) : self.await_signal(0);
        fate == Fate::kStops ? self.stop(0) : void();
        move_all(receiver);
        expect_all(payloads);
        if (fate == Fate::kStops) {
          ::kill(self.pid_of(0), SIGCONT);
        } else {
          move(stage, From::kStream, payloads[0], 4);
          stage.finish_badly(WPL_ERR_PEER_LOST, {"rank 0"});
        }
        self.signal(0);
      });
    }
  }
}

TEST_P(StreamFifos, FailTheReceiveOfALongSendThatWasLostAndNotGiveItTheNextMessage) {
  for (const From receiver : {From::kHost, From::kStream}) {
    on_one_transport([&](Stage& stage) {
      open_gates(stage);
      std::vector<Payload> payloads = payloads_for(stage, {kLongBytes, 8});
      Group group(stage.comm);
      group.send(payloads[0], stage.peer, 4).send(payloads[1], stage.peer, 4).prepare();
      stage.self.sync();
      if (stage.is_first()) {
        group.enqueue(stage.app_stream.handle());
        std::this_thread::sleep_for(200ms);
        stage.comm.abort("bored");
        stage.app_stream.synchronize();
        expect_status(wpl_port_status(stage.comm.handle(), WPL_PORT_CLEAR), WPL_ERR_ABORTED);
        return stage.self.sync();
      }
      stage.self.sync();
      if (receiver == From::kHost) {
        expect_status(
            wpl_recv(stage.comm.handle(), payloads[0].data(), kLongBytes, 0, 4, nullptr, nullptr),
            WPL_ERR_PEER_LOST);
      } else {
        move(stage, receiver, payloads[0], 4);
        stage.finish_badly(WPL_ERR_PEER_LOST, {"rank 0"});
      }
      move(stage, receiver, payloads[1], 4);
      stage.finish_well();
      payloads[0].expect_blank();
      payloads[1].expect(2);
    });
  }
}

TEST_P(StreamFifos, KeepTheOrderWhileStartersChangeAtRandom) {
  on_one_transport([](Stage& stage) {
    constexpr std::size_t kBatch = 48;
    constexpr std::array kSizes{0UL, 8UL, 8UL, 100UL, 5000UL, kEagerBytes, kEagerBytes + 8, kMiB};
    std::mt19937 shared(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp): both ranks draw the same sizes.
    std::mt19937 own(stage.self.rank() + 2);
    for (int batch = 0; batch < (is_slow() ? 6 : 30); ++batch) {
      const Step step(stage.self, fmt::format("batch {}", batch));
      std::vector<std::size_t> sizes(kBatch);
      std::ranges::generate(sizes, [&] { return kSizes.at(shared() % kSizes.size()); });
      std::vector<Payload> payloads = payloads_for(stage, sizes);
      if (batch % 3 == 0) {
        open_gates(stage);
      }
      for (Payload& payload : payloads) {
        const From from = own() % 12 == 0 ? From::kHost : kGpuStarters.at(own() % 5 / 2 * 2);
        if (from == From::kHost) {
          stage.finish_well();
        }
        move(stage, from, payload, 0);
        if (from == From::kHost) {
          stage.finish_well();
        }
      }
      stage.finish_well();
      expect_all(payloads);
      stage.self.sync();
    }
  });
}

}  // namespace
}  // namespace suite
