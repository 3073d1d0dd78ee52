#include "sys/siphash.hpp"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <numeric>
#include <string>
#include <vector>

namespace wpl {
namespace {

/// As in the authors' test vectors, the key's bytes and the message's count up from zero.
std::string hash_of_counting_bytes(std::size_t count) {
  const Secret key{{0x0706050403020100, 0x0f0e0d0c0b0a0908}};
  std::vector<std::uint8_t> message(count);
  std::iota(message.begin(), message.end(), std::uint8_t{0});
  std::string text;
  for (const std::uint64_t word : siphash(key, std::as_bytes(std::span(message))).words) {
    for (int shift = 0; shift < 64; shift += 8) {
      text += fmt::format("{:02x}", word >> shift & 0xff);
    }
  }
  return text;
}

TEST(UnitSipHash, MatchesThePublishedVectors) {
  EXPECT_EQ(hash_of_counting_bytes(0), "a3817f04ba25a8e66df67214c7550293");
  EXPECT_EQ(hash_of_counting_bytes(1), "da87c1d86b99af44347659119b22fc45");
  EXPECT_EQ(hash_of_counting_bytes(7), "a1f1ebbed8dbc153c0b84aa61ff08239");
  EXPECT_EQ(hash_of_counting_bytes(8), "3b62a9ba6258f5610f83e264f31497b4");
  EXPECT_EQ(hash_of_counting_bytes(9), "264499060ad9baabc47f8b02bb6d71ed");
  EXPECT_EQ(hash_of_counting_bytes(15), "5493e99933b0a8117e08ec0f97cfc3d9");
  EXPECT_EQ(hash_of_counting_bytes(16), "6ee2a4ca67b054bbfd3315bf85230577");
  EXPECT_EQ(hash_of_counting_bytes(56), "1938f2cf72d54ee97e94166fa91d2a36");
  EXPECT_EQ(hash_of_counting_bytes(63), "5150d1772f50834a503e069a973fbd7c");
}

}  // namespace
}  // namespace wpl
