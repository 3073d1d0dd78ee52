// A collective that cannot succeed ends on every rank, says why, and leaves the comm usable.
#include <thread>

#include "collective/trial.hpp"
#include "core/comm.hpp"
#include "doubles/test_accelerator.hpp"
#include "harness/routes.hpp"

namespace suite {
namespace {

wpl_status status_of(Rank& self, const Case& what, std::chrono::microseconds timeout = 0us) {
  const Trial trial(what, self.rank(), self.size());
  wpl_collective collective = trial.collective();
  collective.timeout_us = us(timeout);
  return wpl_collective_run(self.handle(), &collective);
}

TEST(CollectiveFailure, RanksThatDisagreeAllLearnTheDifference) {
  struct Quarrel {
    Case most;
    Case one;
    std::array<const char*, 3> words;
  };
  const std::array<Quarrel, 7> quarrels{{
      {{}, {.kind = WPL_COLLECTIVE_ALLGATHER}, {"on the collective", "allreduce", "allgather"}},
      {{.kind = WPL_COLLECTIVE_SCATTER, .count = 9'000},
       {.kind = WPL_COLLECTIVE_ALLTOALLV},
       {"", "scatter", "all-to-all-v"}},
      {{}, {.type = WPL_TYPE_FLOAT32}, {"on the type", "int32", "float32"}},
      {{}, {.reduction = WPL_REDUCTION_MAX}, {"on the reduction", "sum", "maximum"}},
      {{.kind = WPL_COLLECTIVE_BROADCAST},
       {.kind = WPL_COLLECTIVE_BROADCAST, .root = 1},
       {"on the root", "has 0", "has 1"}},
      {{.count = 16}, {.count = 100'000}, {"on the count", "has 16", "has 100000"}},
      {{.count = 0}, {.count = 1}, {"on the count", "has 0", "has 1"}},
  }};
  for (const int ranks : {2, 6}) {
    run_on_every_link({.ranks = ranks}, [&](Rank& self) {
      for (int odd = 0; const auto& [most, one, words] : quarrels) {
        const Step step(self, one.name());
        expect_invalid(status_of(self, self.rank() == odd++ % ranks ? one : most),
                       {"disagree", words[0], words[1], words[2]});
        try_out(self, {.count = 5'000});
      }
    });
  }
}

TEST(CollectiveFailure, BothOfAPairHearOfCountsThatDoNotFit) {
  run({.ranks = 3}, [](Rank& self) {
    std::array<int, 30> input{};
    std::array<int, 30> output{};
    std::array<std::uint64_t, 3> received{};
    for (const std::uint64_t count : {4, 6}) {
      const std::array<std::uint64_t, 3> fives{5, 5, 5};
      const std::array<std::uint64_t, 3> sent{5, self.rank() == 0 ? count : 5, 5};
      const wpl_collective collective =
          warpline::alltoallv(input, output,
                              {.input_counts = sent.data(),
                               .output_counts = fives.data(),
                               .received_counts = count == 6 ? received.data() : nullptr});
      expect_invalid(wpl_collective_run(self.handle(), &collective),
                     {"all-to-all-v", fmt::format("rank 0 sends {} elements to rank 1", count),
                      count == 6 ? "has room for 5" : "expects 5"});
    }
    try_out(self, {.kind = WPL_COLLECTIVE_ALLTOALLV, .count = 9});
  });
}

TEST(CollectiveFailure, ARankWithNothingToSendIsNotInPlace) {
  run({}, [](Rank& self) {
    const std::vector<int> input(self.rank(), 7);
    std::vector<int> output(1);
    const std::array<std::uint64_t, 2> counts{input.size(), 0};
    const std::array<std::uint64_t, 2> offsets{0, 0};
    const std::array<std::uint64_t, 2> coming{0, 1 - input.size()};
    self.comm().run(
        warpline::alltoallv(input, output, {counts.data(), coming.data(), offsets.data()}));
    EXPECT_EQ(output[0], self.rank() == 0 ? 7 : 0);
  });
}

TEST(CollectiveFailure, ASecondArgumentCheckCutsOffItsSender) {
  run({}, [](Rank& self) {
    if (self.rank() == 0) {
      Payload in(8);
      expect_status(recv(self, in, 1, 0), WPL_ERR_PROTOCOL, {"rank 1 sent two argument checks"});
      return;
    }
    auto& comm = *reinterpret_cast<wpl::Comm*>(self.handle());
    const wpl::Comm::Lock comm_lock(comm);
    for (const std::byte payload : {std::byte{1}, std::byte{2}}) {
      EXPECT_TRUE(comm.peer(0).link->try_send(
          0, in_space(wpl::kArgumentCheck, wpl::kCollectiveSpace), 0, &payload, 1));
    }
  });
}

TEST(CollectiveFailure, CountsOnTheGpuAreCheckedWhenTheyAreRead) {
  run({.gpu = Gpu::kDouble}, [](Rank& self) {
    const Trial trial({.kind = WPL_COLLECTIVE_ALLTOALLV, .count = 30, .list_memory = Kind::kDouble},
                      self.rank(), 2);
    wpl_collective collective = trial.collective();
    collective.output_count -= self.rank();
    expect_invalid(wpl_collective_run(self.handle(), &collective),
                   {"`output_counts` has 30 elements at offset 30", "has 59"});
    try_out(self, {});
  });
}

TEST(CollectiveFailure, ATimeoutNamesTheLateRankWhichThenFailsToo) {
  run_on_every_link({.ranks = 3, .settings = "unexpected_limit = 256K"}, [](Rank& self) {
    constexpr int kRounds = 30;
    const auto round_of = [](int round) {
      return Case{.count = round % 2 == 0 ? 2'000U : 50'000U};
    };
    if (self.rank() == 2) {
      self.progress_until_signal(0);
      self.progress_until_signal(1);
    }
    for (int round = 0; round < kRounds; ++round) {
      const wpl_status status = status_of(self, round_of(round), self.rank() == 2 ? 10s : 1ms);
      // A short one needs only what the others sent before they gave up.
      if (self.rank() != 2 || round % 2 != 0) {
        expect_status(status, WPL_ERR_TIMEOUT, {"allreduce", "timed out after 1 ms"});
      }
    }
    self.signal(2);
    try_out(self, {.count = 50'000});
    if (self.rank() == 0) {
      expect_status(wpl_barrier(self.handle(), us(10ms)), WPL_ERR_TIMEOUT,
                    {"barrier", "rank ", "has not started it"});
    }
  });
}

TEST(CollectiveFailure, OneThatIsAbandonedHalfWayEndsOnTheOthersAndWritesNoMore) {
  run_on_every_link({.ranks = 3, .settings = "unexpected_limit = 256K"}, [](Rank& self) {
    for (const wpl_collective_kind kind :
         {WPL_COLLECTIVE_ALLREDUCE, WPL_COLLECTIVE_ALLGATHER, WPL_COLLECTIVE_ALLTOALL}) {
      const Trial trial({.kind = kind, .count = 400'000, .in_place = true}, self.rank(), 3);
      if (self.rank() != 1) {
        Request request = self.comm().start(trial.collective());
        self.signal(1);
        try {
          request.wait();
          trial.check();  // Rank 1 was held up after it had started, and its share was taken.
        } catch (const warpline::Error& error) {
          expect_status(error.status(), WPL_ERR_CANCELLED, {"rank 1 gave it up", "abandoned"});
        }
        try_out(self, {});
        continue;
      }
      self.await_signal(0);
      self.progress_for(1ms);
      self.await_signal(2);
      self.progress_for(1ms);
      std::ignore = self.comm().start(trial.collective());
      const std::span output(static_cast<char*>(trial.collective().output),
                             4 * trial.collective().output_count);
      std::memset(output.data(), 0, output.size());
      try_out(self, {});
      EXPECT_EQ(std::string_view(output.data(), output.size()).find_first_not_of('\0'),
                std::string_view::npos);
    }
  });
}

TEST(CollectiveFailure, OneThatIsCancelledBeforeItsTurnKeepsItsPlace) {
  run({}, [](Rank& self) {
    std::vector<Trial> trials;
    std::vector<Request> requests;
    trials.reserve(3);
    if (self.rank() == 1) {
      self.await_signal(0);
    }
    for (int i = 0; i < 3; ++i) {
      requests.push_back(
          self.comm().start(trials.emplace_back(Case{}, self.rank(), 2).collective()));
    }
    if (self.rank() == 0) {
      expect_refusal([&] { requests[2].wait(1ms); }, WPL_ERR_TIMEOUT,
                     {"behind an earlier allreduce", "rank 1 has not started it"});
      EXPECT_TRUE(requests[1].cancel());
      self.signal(1);
    } else {
      expect_refusal([&] { requests[1].wait(); }, WPL_ERR_CANCELLED, {"rank 0 gave it up"});
    }
    for (const int i : {0, 2}) {
      requests[i].wait();
      trials[i].check();
    }
  });
}

// The survivors stay until all have failed, so it is not their leaving that ends the others' waits.
TEST(FaultKilledPeer, FailsACollectiveOnEveryRank) {
  for (const bool has_started : {false, true}) {
    for (const wpl_collective_kind kind : {WPL_COLLECTIVE_ALLREDUCE, WPL_COLLECTIVE_ALLGATHER}) {
      const int victim = kind == WPL_COLLECTIVE_ALLREDUCE ? 0 : 3;
      run_on_every_link({.ranks = 6, .victims = {victim}}, [&](Rank& self) {
        const Trial trial({.kind = kind, .count = 200'000}, self.rank(), self.size());
        self.comm().barrier();
        if (self.rank() == victim) {
          self.progress_for(20ms);
          const Request request = has_started ? self.comm().start(trial.collective()) : Request();
          die();
        }
        const wpl_status status = wpl_collective_run(self.handle(), &trial.collective());
        if (status == WPL_OK && has_started) {
          trial.check();  // The victim was held up before it died, and its share was taken.
        } else {
          expect_status(status, WPL_ERR_PEER_LOST, {fmt::format("rank {}", victim)});
        }
        expect_status(wpl_barrier(self.handle(), WPL_DEFAULT_TIMEOUT), WPL_ERR_PEER_LOST);
      });
    }
  }
}

TEST(CollectiveFailure, AnAbortEndsAllThatWait) {
  run({}, [](Rank& self) {
    if (self.rank() == 1) {
      self.await_signal(0);
      expect_status(status_of(self, {.count = 50'000}), WPL_ERR_PEER_LOST, {"enough"});
      return;
    }
    const Trial trial({.count = 50'000}, 0, 2);
    std::array requests{self.comm().start(trial.collective()),
                        self.comm().start(warpline::barrier())};
    std::jthread([&] { self.comm().abort("enough"); }).join();
    for (Request& request : requests) {
      expect_refusal([&] { request.wait(); }, WPL_ERR_ABORTED, {"enough"});
    }
    expect_status(status_of(self, {}), WPL_ERR_ABORTED, {"allreduce"});
    self.signal(1);
  });
}

TEST(CollectiveFailure, AFailedGpuFailsIt) {
  run({.gpu = Gpu::kDouble}, [](Rank& self) {
    const Kind memory = self.rank() == 0 ? Kind::kDouble : Kind::kHost;  // So it goes by messages.
    const Trial trial({.count = 5'000, .memory = memory}, self.rank(), 2);
    if (self.rank() == 0) {
      TestAccelerator::current().fail_gpu_at_next_batch();
    }
    expect_status(wpl_collective_run(self.handle(), &trial.collective()), WPL_ERR_DEVICE);
    try_out(self, {});
  });
}

TEST(CollectiveFailure, BadArgumentsOnOneRankFailItOnBoth) {
  run({.gpu = Gpu::kDouble}, [](Rank& self) {
    std::array<float, 8> in{};
    std::array<float, 8> out{};
    const std::array<std::uint64_t, 2> fours{4, 4};
    const std::array<std::uint64_t, 2> too_many{4, 5};
    const Payload on_gpu(sizeof in, Kind::kDouble);
    using Change = std::function<void(wpl_collective&)>;
    const auto listed = [&](const Change& change) -> Change {
      return [&, change](wpl_collective& c) {
        c = warpline::alltoallv(in, out,
                                {.input_counts = fours.data(), .output_counts = fours.data()});
        change(c);
      };
    };
    const std::vector<std::pair<Change, const char*>> mistakes{
        {[](auto& c) { c.struct_bytes = 8; }, "struct_bytes"},
        {[](auto& c) { c.kind = 0; }, "no kind"},
        {[](auto& c) { c.kind = 11; }, "no kind"},
        {[](auto& c) { c.kind = WPL_COLLECTIVE_BARRIER; }, "no input"},
        {[](auto& c) { c.type = 15; }, "no type"},
        {[](auto& c) { c.type = WPL_TYPE_BYTE; }, "cannot be reduced"},
        {[](auto& c) { c.op = 7; }, "no reduction"},
        {[](auto& c) { c.type = WPL_TYPE_FLOAT32, c.op = WPL_REDUCTION_WRAPPED_AVERAGE; },
         "only integers"},
        {[](auto& c) { c.op = WPL_REDUCTION_PREMULTIPLIED_SUM; }, "`factor` is NULL"},
        {[&](auto& c) { c.factor = in.data(); }, "`factor` is set"},
        {[&](auto& c) { c = warpline::premultiplied(warpline::alltoall(out), in.data()); }, "`op`"},
        {[&](auto& c) { c = warpline::premultiplied<void>(c, on_gpu.data()); },
         "`factor` must be in host memory"},
        {[](auto& c) { c.type = WPL_TYPE_COMPLEX64, c.op = WPL_REDUCTION_PRODUCT; },
         "complex64 has no product"},
        {[](auto& c) { c.type = WPL_TYPE_COMPLEX64, c.op = WPL_REDUCTION_MIN; },
         "complex64 has no minimum"},
        {[](auto& c) { c.type = WPL_TYPE_COMPLEX128, c.op = WPL_REDUCTION_MAX; },
         "complex128 has no maximum"},
        {[](auto& c) { c.memory = 2; }, "no memory"},
        {[](auto& c) { c.flags = 2; }, "unknown flags"},
        {[](auto& c) { c.flags = WPL_IN_PLACE; }, "`input` is set"},
        {[&](auto& c) { c = warpline::allreduce(std::span<float>(), out); }, "`input` has 0"},
        {[](auto& c) { c.root = 1; }, "`root`"},
        {[](auto& c) { c.reserved = 1; }, "`reserved`"},
        {[](auto& c) { c.timeout_us = -2; }, "timeout"},
        {[&](auto& c) { c = warpline::broadcast(out, 2); }, "the root is 2"},
        {[&](auto& c) { (c = warpline::alltoall(out)).op = WPL_REDUCTION_MAX; }, "`op`"},
        {[](auto& c) { c.input = nullptr; }, "`input`: the buffer pointer is NULL"},
        {[](auto& c) { c.output = nullptr; }, "`output`: the buffer pointer is NULL"},
        {[](auto& c) { c.output_count = 7; }, "`output` has 7"},
        {[](auto& c) { c.input_count = SIZE_MAX / 2; }, "more than any buffer"},
        {[&](auto& c) { c = warpline::allgather(std::span(out).first(7)); }, "each of 2 ranks"},
        {[&](auto& c) {
           c = warpline::allreduce(std::span(in).first(4), std::span(in).subspan(1, 4));
         },
         "overlap"},
        {[&](auto& c) { c.output = on_gpu.data(); }, "both be in host memory"},
        {[&](auto& c) { c.input_counts = fours.data(); }, "only an all-to-all-v"},
        {listed([](auto& c) { c.output_counts = nullptr; }), "`output_counts`"},
        {listed([&](auto& c) { c.input_counts = too_many.data(); }), "5 elements at offset 4"},
        {listed([&](auto& c) { c.input_offsets = too_many.data(); }), "4 elements at offset 5"},
        {listed([&](auto& c) { c.input = c.output, c.input_counts = too_many.data(); }),
         "in place"},
    };
    for (const auto& [change, words] : mistakes) {
      wpl_collective collective = warpline::allreduce(in, out);
      if (self.rank() == 0) {
        change(collective);
      }
      expect_invalid(wpl_collective_run(self.handle(), &collective), {words});
    }
    wpl_collective good = warpline::allreduce(in, out);
    expect_invalid(wpl_collective_run(nullptr, &good), {"`comm`"});
    expect_invalid(wpl_collective_run(self.handle(), nullptr), {"`collective`"});
    expect_invalid(wpl_collective_start(self.handle(), &good, nullptr), {"`request`"});
    good.timeout_us = 1;
    wpl_request* request = nullptr;
    expect_invalid(wpl_collective_start(self.handle(), &good, &request), {"timeout"});
    std::array<int, 8> other_type{};
    EXPECT_THROW(std::ignore = warpline::allreduce(in, other_type), warpline::Error);
    try_out(self, {});
  });
}

}  // namespace
}  // namespace suite
