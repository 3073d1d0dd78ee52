// The sizes of the verbs link's queues, and what a list of pages costs.
#include <sys/resource.h>

#include <numeric>

#include "rdma/steps.hpp"
#include "transport/verbs/buffers.hpp"
#include "transport/verbs/completion_queue.hpp"

namespace suite {
namespace {

using wpl::verbs::CompletionQueue;

/// Gives `used` of a comm's peers their shares, checks that the CQ could take a flush of every QP,
/// and returns the depths of their RMA QPs.
std::vector<std::uint32_t> rma_depths(const char* settings, int peers, int used) {
  constexpr int kReceives = 512;
  const auto ports = wpl::verbs::open_ports(wpl::read_settings(nullptr, settings), "");
  const wpl::verbs::Domain domain(ports.front(), 0);
  CompletionQueue cq(domain, peers, kReceives);
  std::vector<std::uint32_t> depths;
  std::int64_t cqes = kReceives;
  for (int peer = 0; peer < used; ++peer) {
    const CompletionQueue::Depths share = cq.take_share();
    cqes += share.frames + 2 * share.rma;
    EXPECT_LE(cqes, cq.get()->cqe);
    EXPECT_GE(share.frames, 16);
    depths.push_back(share.rma);
  }
  return depths;
}

void with_nic_alone(const NicFeatures& features, const std::function<void()>& body) {
  run({.ranks = 1, .layout = Layout::kThreads, .nic = &features, .connected = false},
      [&](Rank&) { body(); });
}

TEST(VerbsQueues, AreAsDeepInALargeCommAsInASmallOne) {
  with_nic_alone({}, [] {
    for (const auto& [peers, used] : {std::pair(1, 1), {1023, 1023}, {65535, 200}}) {
      EXPECT_EQ(rma_depths("", peers, used), std::vector<std::uint32_t>(used, 128)) << peers;
    }
  });
}

TEST(VerbsQueues, GetShallowerForLaterPeersIfTheCqCannotGrow) {
  for (const NicFeatures& features : {NicFeatures{.resizes_cq = false}, {.max_cqe = 65535}}) {
    with_nic_alone(features, [] {
      const std::vector<std::uint32_t> depths = rma_depths("", 1023, 1023);
      EXPECT_EQ(depths.front(), 128);
      EXPECT_EQ(std::ranges::min(depths), 4);
    });
  }
}

TEST(VerbsQueues, NeedNoResizeOnBroadcom) {
  with_nic_alone({.vendor = 0x14e4, .resizes_cq = false}, [] {
    EXPECT_EQ(rma_depths("", 1023, 1023), std::vector<std::uint32_t>(1023, 128));
  });
}

TEST(SoftRoce, TheCqGrowsWithThePeersInUse) {
  on_soft_roce({}, [](Rank&) {
    // The first size serves 32 peers in full, and Soft-RoCE's limit of 32,767 CQEs serves 62.
    EXPECT_EQ(rma_depths("nic = rxe0", 60, 60), std::vector<std::uint32_t>(60, 128));
  });
}

// A link posts its buffers in batches of 32, so up to 31 may be waiting to go back.
TEST(VerbsQueues, TheReceiveQueueGrowsWithThePeersInUse) {
  run({.ranks = 10,
       .layout = Layout::kThreads,
       .nic = plain_nic(),
       .transport = "verbs",
       .connected = false},
      [](Rank& self) {
        const rlimit ample{256 * kMiB, 256 * kMiB};  // The ten ranks share its budget.
        if (setrlimit(RLIMIT_MEMLOCK, &ample) != 0) {
          GTEST_SKIP() << "needs a locked-memory limit of 256 MiB, as it has under make test-rdma";
        }
        self.reconnect("");
        const auto meet = [&](int peer) {
          if (self.rank() == 0 || self.rank() == peer) {
            expect_usable(self.comm(), self.rank() == 0 ? peer : 0);
          }
        };
        for (int peer = 1; peer <= 8; ++peer) {
          meet(peer);
        }
        EXPECT_LE(counts(self).shared_receives, 512);
        meet(9);
        EXPECT_GT(counts(self).shared_receives, 9 * 64 - 32);
      });
}

TEST(VerbsQueues, TheReceiveQueuesOfAProcessShareHalfOfItsLockedMemory) {
  with_nic_alone({}, [] {
    const rlimit low{8 * kMiB, 8 * kMiB};
    if (setrlimit(RLIMIT_MEMLOCK, &low) != 0) {
      GTEST_SKIP() << "needs a locked-memory limit of 8 MiB";
    }
    const auto ports = wpl::verbs::open_ports(wpl::read_settings(nullptr, ""), "");
    const wpl::verbs::Domain domain(ports.front(), 0);
    // Each of these would take 2 MiB, or 256 buffers, if it were alone.
    std::deque<wpl::verbs::SharedReceiveQueue> queues;
    std::size_t total = 0;
    for (std::size_t made = 0; made < 8; ++made) {
      queues.emplace_back(domain, 100).grow_for(100);
      EXPECT_GE(queues.back().size(), 64);
      total += queues.back().size();
    }
    // The first two have used up the budget of 512, and the rest have only the least.
    EXPECT_LE(total, 512 + 6 * 64);
    queues.clear();
    EXPECT_EQ(queues.emplace_back(domain, 100).size(), 256);
  });
}

TEST(VerbsQueues, AListOfPagesIsPostedInChainsThatFillTheQueue) {
  on_test_nic({}, "", [](Rank& self) {
    constexpr std::size_t kCount = 1024;
    constexpr std::size_t kPage = 4 * kKiB;
    std::vector<std::uint64_t> backwards(kCount);
    std::iota(backwards.rbegin(), backwards.rend(), 0);
    const auto layout = warpline::Layout::pages(backwards, kPage);
    Payload memory = self.rank() == 0 ? Payload::of(1, kCount * kPage) : Payload(kCount * kPage);
    const warpline::Region region = region_of(self, memory);
    warpline::Window window(self.comm(), &region);
    const TestNic::Counts before = counts(self);
    if (self.rank() == 0) {
      TestNic::current().hold_transfers(true);
      Request put = window.iput(memory, 1, 0, {.local = layout, .remote = layout});
      while (TestNic::current().counts().pending_transfers == 0) {
        self.progress_for(100us);
      }
      self.progress_for(1ms);
      EXPECT_EQ(TestNic::current().counts().pending_transfers, 128);
      TestNic::current().hold_transfers(false);
      put.wait();
    }
    const TestNic::Counts after = counts(self);
    memory.expect(1);
    EXPECT_EQ(after.writes - before.writes, kCount);
    // The read that follows the writes makes one more chain.
    EXPECT_EQ(after.transfer_doorbells - before.transfer_doorbells, kCount / 32 + 1);
    EXPECT_EQ(after.signalled_transfers - before.signalled_transfers, kCount / 32 + 1);
  });
}

}  // namespace
}  // namespace suite
