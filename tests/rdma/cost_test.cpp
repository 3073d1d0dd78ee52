// What the usual operations ask of a NIC, counted on the test NIC. docs/rdma.md has these figures.
#include <numeric>

#include "rdma/steps.hpp"

namespace suite {
namespace {

/// What both ranks have asked for between them. Each send here has a doorbell of its own.
struct NicCost {
  std::size_t sends;
  std::size_t transfers;  ///< These are the WRs of reads and writes.
  std::size_t transfer_doorbells;
  std::size_t registrations;

  friend bool operator==(const NicCost&, const NicCost&) = default;
  friend void PrintTo(const NicCost& cost, std::ostream* out) {
    *out << fmt::format("{{{}, {}, {}, {}}}", cost.sends, cost.transfers, cost.transfer_doorbells,
                        cost.registrations);
  }
};

/// The first run connects the ranks, and is not counted.
template <class Work>
NicCost cost_of(Rank& self, Work work) {
  work();
  const TestNic::Counts before = counts(self);
  work();
  const TestNic::Counts after = counts(self);
  return {after.sends - before.sends, after.reads + after.writes - before.reads - before.writes,
          after.transfer_doorbells - before.transfer_doorbells,
          after.registrations - before.registrations};
}

void send_to_rank_1(Rank& self, Payload& payload) {
  if (self.rank() == 0) {
    self.comm().send(payload, 1);
  } else {
    self.comm().recv(payload, 0);
  }
}

TEST(VerbsCost, OfAStreamOfShortMessages) {
  on_test_nic({}, "", [](Rank& self) {
    Payload payload(8);
    const NicCost cost = cost_of(self, [&] {
      for (int message = 0; message < 1000; ++message) {
        send_to_rank_1(self, payload);
      }
    });
    EXPECT_EQ(cost, (NicCost{1000, 0, 0, 0}));
  });
}

TEST(VerbsCost, OfALongMessage) {
  on_test_nic({}, "", [](Rank& self) {
    Payload payload(64 * kMiB);
    EXPECT_EQ(cost_of(self, [&] { send_to_rank_1(self, payload); }), (NicCost{2, 1, 1, 2}));
    const warpline::Region region = region_of(self, payload);
    EXPECT_EQ(cost_of(self, [&] { send_to_rank_1(self, payload); }), (NicCost{2, 1, 1, 0}));
  });
}

TEST(VerbsCost, OfAPutOfManyPages) {
  on_test_nic({}, "", [](Rank& self) {
    constexpr std::size_t kCount = 16'384;
    std::vector<std::uint64_t> backwards(kCount);
    std::iota(backwards.rbegin(), backwards.rend(), 0);
    const auto layout = warpline::Layout::pages(backwards, 4 * kKiB);
    Payload memory(kCount * 4 * kKiB);
    const warpline::Region region = region_of(self, memory);
    warpline::Window window(self.comm(), &region);
    const NicCost cost = cost_of(self, [&] {
      if (self.rank() == 0) {
        window.iput(memory, 1, 0, {.local = layout, .remote = layout}).wait();
      }
    });
    EXPECT_EQ(cost, (NicCost{0, kCount + 1, kCount / 32 + 1, 0}));
  });
}

TEST(VerbsCost, OfAShortAllreduce) {
  on_test_nic({}, "", [](Rank& self) {
    std::array<float, 8> values{};
    EXPECT_EQ(cost_of(self, [&] { self.comm().run(warpline::allreduce(values)); }),
              (NicCost{2, 0, 0, 0}));
  });
}

}  // namespace
}  // namespace suite
