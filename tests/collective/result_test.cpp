// Collectives give what the reference does, whatever the algorithm, the memory and the transport.
#include <sys/mman.h>

#include <cmath>
#include <random>
#include <set>
#include <thread>

#include "collective/trial.hpp"
#include "harness/hosts.hpp"
#include "harness/routes.hpp"

namespace suite {
namespace {

/// None, one that fits an opening, and one that is cut into unequal shares and segments.
constexpr std::array<std::uint64_t, 3> kCounts{0, 3, 9'001};

/// Each kind and count, with the other choices taking turns.
void try_every_kind(Rank& self, Kind memory, std::span<const std::uint64_t> counts = kCounts) {
  int turn = 0;
  for (const wpl_collective_kind kind : kKindsWithData) {
    for (const std::uint64_t count : counts) {
      for (const bool in_place : {false, true}) {
        ++turn;
        try_out(self, {.kind = kind,
                       .count = count,
                       .type = static_cast<wpl_type>(WPL_TYPE_INT8 + turn * 7 % 10),
                       .reduction = static_cast<wpl_reduction>(turn / 2 % 5),
                       .root = turn / 3,
                       .memory = memory,
                       .in_place = in_place,
                       .misalignment = static_cast<std::size_t>(turn % 3),
                       .list_memory = in_place ? Kind::kHost : memory});
      }
    }
  }
}

void try_every_reduction(Rank& self, Kind memory, std::uint64_t count) {
  for (const auto& [type, reduction] : every_reduction()) {
    try_out(self, {.count = count,
                   .type = type,
                   .reduction = reduction,
                   .memory = memory,
                   .factor_memory = memory});
  }
}

/// Each kind that reduces, at each count, with the other choices taking turns.
void try_premultiplied_sums(Rank& self, Kind memory,
                            std::span<const std::uint64_t> counts = kCounts) {
  constexpr std::array<wpl_type, 5> kTypes{WPL_TYPE_FLOAT16, WPL_TYPE_COMPLEX128, WPL_TYPE_INT8,
                                           WPL_TYPE_FLOAT8_E4M3, WPL_TYPE_COMPLEX64};
  int turn = 0;
  for (const wpl_collective_kind kind :
       {WPL_COLLECTIVE_REDUCE, WPL_COLLECTIVE_ALLREDUCE, WPL_COLLECTIVE_REDUCE_SCATTER}) {
    for (const std::uint64_t count : counts) {
      for (const bool in_place : {false, true}) {
        ++turn;
        try_out(self, {.kind = kind,
                       .count = count,
                       .type = kTypes[turn % kTypes.size()],
                       .reduction = WPL_REDUCTION_PREMULTIPLIED_SUM,
                       .root = turn / 3,
                       .memory = memory,
                       .in_place = in_place,
                       .misalignment = static_cast<std::size_t>(turn % 3),
                       .factor_memory = (turn / 2 + self.rank()) % 2 == 0 ? Kind::kHost : memory});
      }
    }
  }
}

/// The last ranks keep out of shared memory, so each is a machine of its own.
void isolate(Rank& self, int ranks) {
  self.reconnect(self.rank() < self.size() - ranks ? "transport = shm, tcp" : "transport = tcp");
}

class CollectiveResults : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, CollectiveResults, testing::Values(1, 2, 3, 5, 8),
                         testing::PrintToStringParamName());

TEST_P(CollectiveResults, NobodyLeavesABarrierBeforeAllHaveCome) {
  const Pages shared(sizeof(int), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS);
  std::atomic<int>& arrivals = *new (shared.data()) std::atomic<int>;
  run_on_every_link({.ranks = GetParam()}, [&](Rank& self) {
    const int before = self.value_of(0, arrivals.load());
    for (int round = 0; round < 20; ++round) {
      std::this_thread::sleep_for(round % self.size() == self.rank() ? 1ms : 0ms);
      ++arrivals;
      round % 2 == 0 ? self.comm().barrier() : self.comm().run(warpline::barrier());
      ASSERT_GE(arrivals, before + (round + 1) * self.size());
    }
  });
}

TEST_P(CollectiveResults, AreRightOnEveryLinkAndMatchNoReceive) {
  run_on_every_link({.ranks = GetParam()}, [](Rank& self) {
    Payload in(8);
    Request wildcard = self.comm().irecv(in, kAnySource, kAnyTag);
    try_every_kind(self, Kind::kHost);
    self.comm().barrier();
    EXPECT_TRUE(wildcard.cancel());
    EXPECT_FALSE(self.comm().try_probe(kAnySource, kAnyTag));
  });
}

TEST_P(CollectiveResults, AreRightInTwoLevels) {
  run({.ranks = GetParam() + 2, .connected = false}, [](Rank& self) {
    isolate(self, self.size() / 2);
    try_every_kind(self, Kind::kHost);
  });
}

TEST_P(CollectiveResults, OfPremultipliedSumsAreRightForEveryAlgorithm) {
  run({.ranks = GetParam(), .connected = false}, [](Rank& self) {
    for (const int isolated : {0, self.size() / 2, self.size()}) {
      isolate(self, isolated);
      try_premultiplied_sums(self, Kind::kHost);
    }
  });
}

class CollectiveGpuResults : public testing::TestWithParam<Gpu> {
 protected:
  static Kind kind() { return GetParam() == Gpu::kCuda ? Kind::kCuda : Kind::kDouble; }
};
INSTANTIATE_TEST_SUITE_P(, CollectiveGpuResults, testing::Values(Gpu::kDouble, Gpu::kCuda),
                         [](const auto& gpu) {
                           return gpu.param == Gpu::kCuda ? "Cuda" : "Double";
                         });

TEST_P(CollectiveGpuResults, AreRightOnEveryLink) {
  for (const int ranks : {1, 2, 3, 5, 8}) {
    const Body body = [](Rank& self) {
      try_every_kind(self, kind(), std::span(kCounts).last(self.size() > 3 ? 1 : 3));
    };
    const Job job{.ranks = ranks, .gpu = GetParam(), .deadline = 180s};
    ranks == 3 ? run_on_every_link(job, body) : static_cast<void>(run(job, body));
  }
}

TEST_P(CollectiveGpuResults, AreRightForEveryReduction) {
  run({.ranks = 3, .gpu = GetParam()}, [](Rank& self) {
    try_every_reduction(self, kind(), 777);
    isolate(self, 1);
    try_every_reduction(self, kind(), 777);
  });
}

TEST_P(CollectiveGpuResults, OfPremultipliedSumsAreRightForEveryAlgorithm) {
  run({.ranks = 1, .gpu = GetParam()}, [](Rank& self) { try_premultiplied_sums(self, kind()); });
  run({.ranks = 3, .gpu = GetParam(), .deadline = 180s}, [](Rank& self) {
    try_premultiplied_sums(self, self.rank() == 1 ? Kind::kHost : kind());
    for (const int isolated : {0, 1, 3}) {
      isolate(self, isolated);
      try_premultiplied_sums(self, kind());
    }
  });
}

// The products take scratch memory too, and so must shorten the stages.
TEST_P(CollectiveGpuResults, OfPremultipliedSumsAreRightOverSeveralStages) {
  if (GetParam() == Gpu::kDouble && is_slow()) {
    GTEST_SKIP() << "too slow here";
  }
  run({.ranks = 3, .gpu = GetParam(), .deadline = 180s}, [](Rank& self) {
    for (const wpl_collective_kind what :
         {WPL_COLLECTIVE_ALLREDUCE, WPL_COLLECTIVE_REDUCE_SCATTER}) {
      try_out(self, {.kind = what,
                     .count = what == WPL_COLLECTIVE_ALLREDUCE ? 700'001U : 400'001U,
                     .type = WPL_TYPE_COMPLEX128,
                     .reduction = WPL_REDUCTION_PREMULTIPLIED_SUM,
                     .memory = kind(),
                     .in_place = self.rank() == 0,
                     .factor_memory = kind()});
    }
  });
}

TEST_P(CollectiveGpuResults, AreRightWhereRanksDifferInMemoryAndPlace) {
  run({.ranks = 3, .gpu = GetParam()}, [](Rank& self) {
    for (const wpl_collective_kind what : kKindsWithData) {
      for (const std::uint64_t count : {2, 5'000}) {
        try_out(self, {.kind = what,
                       .count = count,
                       .type = WPL_TYPE_BFLOAT16,
                       .memory = self.rank() == 1 ? kind() : Kind::kHost,
                       .in_place = self.rank() == static_cast<int>(count % 3)});
      }
    }
  });
}

TEST_P(CollectiveGpuResults, AreRightOverSeveralStages) {
  if (GetParam() == Gpu::kDouble && is_slow()) {
    GTEST_SKIP() << "too slow here";
  }
  run({.gpu = GetParam()}, [](Rank& self) {
    for (const wpl_collective_kind what :
         {WPL_COLLECTIVE_ALLREDUCE, WPL_COLLECTIVE_REDUCE_SCATTER, WPL_COLLECTIVE_ALLTOALL}) {
      try_out(self, {.kind = what,
                     .count = what == WPL_COLLECTIVE_REDUCE_SCATTER ? 1'100'001U : 2'200'001U,
                     .type = WPL_TYPE_FLOAT64,
                     .memory = kind(),
                     .in_place = true});
    }
  });
}

TEST(CollectiveResult, IsRightForEveryReductionAndAlgorithm) {
  run({.ranks = 5}, [](Rank& self) {
    for (const int isolated : {0, 2}) {
      isolate(self, isolated);
      try_every_reduction(self, Kind::kHost, 67);
      try_every_reduction(self, Kind::kHost, 17'003);
    }
  });
}

TEST(CollectiveResult, IsRightOverSeveralStagesWithLittleCredit) {
  run({.ranks = 3}, [](Rank& self) {
    for (const char* settings : {"", "transport = tcp", "eager_limit = 0"}) {
      self.reconnect(fmt::format("unexpected_limit = 256K; {}", settings));
      for (const wpl_collective_kind kind : kKindsWithData) {
        const std::uint64_t count =
            kind == WPL_COLLECTIVE_BROADCAST && !is_slow() ? 2'200'001 : 220'001;
        try_out(
            self,
            {.kind = kind, .count = count, .type = WPL_TYPE_INT64, .root = 1, .in_place = true});
      }
    }
  });
}

TEST(CollectiveResult, OfAPremultipliedSumIsRightOverSeveralStages) {
  run({.ranks = 3}, [](Rank& self) {
    for (const int isolated : {0, 1}) {
      isolate(self, isolated);
      try_premultiplied_sums(self, Kind::kHost, std::array<std::uint64_t, 1>{220'001});
    }
  });
}

TEST(CollectiveResult, IsRightOnMoreRanksThanTalkDirectly) {
  run({.ranks = 19}, [](Rank& self) {
    EXPECT_EQ(try_out(self, {.type = WPL_TYPE_FLOAT16}), "collective/tree");
    try_every_kind(self, Kind::kHost, std::array<std::uint64_t, 1>{700});
    // Parts this long are sent a few at a time.
    try_out(self,
            {.kind = WPL_COLLECTIVE_ALLTOALL, .count = 10'000, .in_place = self.rank() % 2 == 0});
    try_out(self, {.kind = WPL_COLLECTIVE_ALLTOALLV, .count = 5000});
  });
}

TEST(CollectiveResult, IsRightOnTheTestNic) {
#ifdef WARPLINE_HAS_VERBS
  for (const Transport& transport : transports(plain_nic())) {
    run({.ranks = 3,
         .layout = Layout::kThreads,
         .gpu = Gpu::kDouble,
         .nic = plain_nic(),
         .settings = transport.settings()},
        [](Rank& self) {
          try_every_kind(self, Kind::kHost, std::array<std::uint64_t, 1>{40'001});
          try_every_kind(self, Kind::kDouble, std::array<std::uint64_t, 1>{9'001});
        });
  }
#else
  GTEST_SKIP() << "needs a build with verbs";
#endif
}

TEST(NetworkCollectives, AreRightOnMachinesOfUnequalSize) {
  run_on_cabled_hosts({0, 1, 1, 0, 1}, {}, [](Rank& self) {
    try_every_kind(self, Kind::kHost);
    try_premultiplied_sums(self, Kind::kHost);
    EXPECT_EQ(try_out(self, {.count = 1'200'001, .type = WPL_TYPE_FLOAT16}),
              "collective/two-level");
    try_out(self, {.kind = WPL_COLLECTIVE_REDUCE, .count = 600'001, .root = 4});
  });
}

TEST(CollectiveResult, NamesItsAlgorithm) {
  run({.ranks = 3}, [](Rank& self) {
    const std::array<std::array<const char*, 3>, 3> paths{{{"direct", "direct", "direct"},
                                                           {"doubling", "two-level", "ring"},
                                                           {"doubling", "ring", "ring"}}};
    for (int isolated = 0; isolated < 3; ++isolated) {
      isolate(self, isolated);
      const auto path = [&](int which) {
        return fmt::format("collective/{}", paths[isolated][which]);
      };
      EXPECT_EQ(try_out(self, {.count = 8}), path(0));
      EXPECT_EQ(try_out(self, {.count = 50'000}), path(1));
      EXPECT_EQ(try_out(self, {.kind = WPL_COLLECTIVE_ALLGATHER, .count = 50'000}), path(2));
    }
  });
}

/// For each algorithm, with five ranks.
void on_every_allreduce(const std::function<void(Rank& self, std::size_t count)>& body) {
  run({.ranks = 5}, [&](Rank& self) {
    for (const int isolated : {0, 2, 5}) {
      isolate(self, isolated);
      for (const std::size_t count : {100, 20'000}) {
        const Step step(self, fmt::format("{} elements, {} ranks apart", count, isolated));
        body(self, count);
      }
    }
  });
}

TEST(CollectiveResult, HasTheSameBitsOnEveryRankRunAfterRun) {
  on_every_allreduce([](Rank& self, std::size_t count) {
    std::mt19937 random(self.rank());
    std::vector<float> mine(count);
    for (float& value : mine) {
      value = std::ldexp(std::uniform_real_distribution<float>(-1, 1)(random), random() % 20);
    }
    std::set<std::size_t> hashes;
    for (int round = 0; round < self.size(); ++round) {
      std::this_thread::sleep_for(round == self.rank() ? 1ms : 0ms);
      std::vector<float> sums(count);
      self.comm().run(warpline::allreduce(mine, sums));
      const std::size_t hash =
          std::hash<std::string_view>()({reinterpret_cast<char*>(sums.data()), 4 * count});
      hashes.insert({hash, self.value_of(round, hash)});
    }
    EXPECT_EQ(hashes.size(), 1);
  });
}

// Any sum of a large element and a one would lose the one, if it were rounded.
TEST(CollectiveResult, OfHalvesIsRoundedOnce) {
  on_every_allreduce([](Rank& self, std::size_t count) {
    for (const auto& [type, large] :
         {std::pair{WPL_TYPE_FLOAT16, 2048}, {WPL_TYPE_BFLOAT16, 256}}) {
      std::vector<std::byte> values(2 * count);
      for (std::size_t i = 0; i < count; ++i) {
        encode(type, static_cast<int>(i % 5) == self.rank() ? large : 1, &values[2 * i]);
      }
      self.comm().run(
          warpline::allreduce({values.data(), count, static_cast<warpline::Type>(type)}));
      for (std::size_t i = 0; i < count; i += 7) {
        ASSERT_EQ(decode(type, &values[2 * i]), large + 4) << i;
      }
    }
  });
}

TEST(CollectiveResult, OfSeveralInFlightComesInOrderBesideMessages) {
  run_on_every_link({.ranks = 3}, [](Rank& self) {
    warpline::Queue queue;
    warpline::Comm comm = self.make_comm();
    std::vector<Trial> trials;
    trials.reserve(2 * kKindsWithData.size());
    for (const std::uint64_t count : {20'000, 2}) {
      for (const wpl_collective_kind kind : kKindsWithData) {
        Trial& trial = trials.emplace_back(Case{.kind = kind, .count = count}, self.rank(), 3);
        comm.start(trial.collective(), queue, &trial);
      }
    }
    if (self.rank() != 2) {
      expect_usable(comm, self.peer());
    }
    for (const Trial& trial : trials) {
      Completion ended{};
      ASSERT_EQ(queue.wait({&ended, 1}).size(), 1);
      ASSERT_EQ(ended.cookie, &trial);
      EXPECT_EQ(ended.status, WPL_OK);
      EXPECT_EQ(ended.tag, trial.collective().kind);
      trial.check();
    }
    self.sync();
  });
}

}  // namespace
}  // namespace suite
