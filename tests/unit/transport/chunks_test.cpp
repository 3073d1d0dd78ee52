#include "transport/shm/chunks.hpp"

#include <gtest/gtest.h>

#include <array>
#include <set>

namespace wpl::shm {
namespace {

struct Peers {
  std::array<std::atomic<std::uint32_t>, 3> consumed{};
  std::array<std::uint32_t, 3> sent{};
  Chunks chunks{{consumed.data(), &consumed[1], &consumed[2]}};

  /// Takes whole chunks until it is refused.
  std::set<std::uint32_t> fill(std::size_t peer) {
    std::set<std::uint32_t> offsets;
    for (std::uint32_t offset = 0; (offset = chunks.try_take(static_cast<int>(peer), kChunkBytes,
                                                             sent[peer] + 1)) != Chunks::kNoRoom;
         ++sent[peer]) {
      EXPECT_TRUE(offsets.insert(offset).second) << "handed out twice: " << offset;
    }
    return offsets;
  }
};

TEST(UnitChunks, PeersThatDoNotReadCannotStarveAnother) {
  Peers peers;
  std::set<std::uint32_t> held = peers.fill(0);
  held.merge(peers.fill(1));
  ASSERT_EQ(held.size(), shared_chunks(3));
  for (int round = 0; round < 3; ++round) {
    const std::set<std::uint32_t> reserve = peers.fill(2);
    ASSERT_EQ(reserve.size(), 1U);
    EXPECT_FALSE(held.contains(*reserve.begin()));
    peers.consumed[2] = peers.sent[2];
  }
}

TEST(UnitChunks, OnlyConsumedChunksComeBackAcrossTheWrapOfFrameNumbers) {
  Peers peers;
  peers.sent[0] = UINT32_MAX - 5;
  peers.consumed[0] = peers.sent[0];
  ASSERT_GT(peers.fill(0).size(), 10U);
  peers.consumed[0] += 3;
  EXPECT_EQ(peers.fill(0).size(), 3U);
  peers.consumed[0] += 7;
  EXPECT_EQ(peers.fill(0).size(), 7U);
}

}  // namespace
}  // namespace wpl::shm
