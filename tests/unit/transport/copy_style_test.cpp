#include "transport/shm/copy_style.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

namespace wpl::shm {
namespace {

TEST(UnitCopyStyle, EveryStyleCopiesExactlyItsBytes) {
  constexpr std::size_t kRoom = 3 * 4096;
  std::array<std::byte, kRoom> source{};
  for (std::size_t i = 0; i < kRoom; ++i) {
    source.at(i) = static_cast<std::byte>(1 + i % 251);
  }
  for (std::size_t style = 0; style < copy_styles_available(); ++style) {
    for (const std::size_t bytes : {0U, 127U, 128U, 4096U, 4097U, 8191U}) {
      alignas(64) std::array<std::byte, kRoom> chunk{};
      std::array<std::byte, kRoom> target{};
      std::array<std::byte, kRoom> expected{};
      std::copy_n(&source[5], bytes, &expected[3]);
      copy_to_chunk(static_cast<CopyStyle>(style), chunk.data(), &source[5], bytes);
      copy_from_chunk(static_cast<CopyStyle>(style), &target[3], chunk.data(), bytes);
      EXPECT_EQ(chunk.at(bytes), std::byte{0});
      EXPECT_TRUE(target == expected) << "style " << style << ", " << bytes << " bytes";
    }
  }
}

using Costs = std::array<std::uint32_t, kCopyStyles>;

/// The share of `samples` for which the chooser wanted `style`. One in 17 meets an interrupt.
double share_of(CopyStyle style, StyleChooser& chooser, const Costs& costs, int samples) {
  int chosen = 0;
  for (int i = 0; i < samples; ++i) {
    const CopyStyle used = chooser.wanted();
    chosen += used == style ? 1 : 0;
    chooser.observe(used, 32768, costs.at(static_cast<std::size_t>(used)) * (i % 17 == 0 ? 50 : 1));
  }
  return static_cast<double>(chosen) / samples;
}

TEST(UnitCopyStyle, TheChooserSettlesOnTheBestAndFollowsAChange) {
  StyleChooser chooser(kCopyStyles);
  EXPECT_GT(share_of(CopyStyle::kVector, chooser, {1500, 1000, 2000}, 100'000), 0.98);
  EXPECT_GT(share_of(CopyStyle::kViaMemory, chooser, {3000, 5000, 2000}, 2000), 0.8);
  // Here the style in use costs what it did, so only a routine trial can find the better one.
  EXPECT_GT(share_of(CopyStyle::kPlain, chooser, {1000, 5000, 2000}, 100'000), 0.9);
}

}  // namespace
}  // namespace wpl::shm
