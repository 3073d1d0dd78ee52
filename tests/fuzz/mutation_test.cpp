// The fuzz targets without libFuzzer: seeded, blind mutations of their seeds.
#include <fmt/ranges.h>
#include <gtest/gtest.h>

#include <random>

#include "fuzz/pretend_driver.hpp"
#include "harness/job.hpp"

namespace suite::fuzz {
namespace {

/// Most targets read the bytes after a seed as edits, so it often grows.
void mutate(std::string& input, std::mt19937& random) {
  constexpr std::array<std::uint8_t, 8> kEdges{0, 1, 2, 0x7f, 0x80, 0xff, '-', '9'};
  const std::size_t at = random() % (input.size() + 1);
  const std::size_t bytes = 1 + random() % 12;
  const unsigned how = input.empty() ? 0 : random() % 8;
  if (how < 4) {
    std::generate_n(std::back_inserter(input), bytes, std::ref(random));
  } else if (how == 4) {
    input.erase(at, bytes);
  } else if (how == 5) {
    input.insert(at, input.substr(random() % input.size(), bytes));
  } else {
    input[at % input.size()] = static_cast<char>(how == 6 ? kEdges[random() % 8] : random());
  }
}

std::string mutation(const Seeds& seeds, unsigned seed) {
  std::mt19937 random(seed);
  std::string input = seeds[random() % seeds.size()];
  for (unsigned count = 1 + random() % 4; count != 0; --count) {
    mutate(input, random);
  }
  return input;
}

class Fuzz : public testing::TestWithParam<const Target*> {};
INSTANTIATE_TEST_SUITE_P(, Fuzz, testing::ValuesIn(kTargets),
                         [](const auto& each) { return each.param->name; });

TEST_P(Fuzz, TakesItsSeedsAndStandsMutationsOfThem) {
  const Target& target = *GetParam();
  const auto first = static_cast<unsigned>(GTEST_FLAG_GET(random_seed) * target.rounds);
  run({.ranks = 1, .connected = false, .deadline = 200s}, [&](Rank& self) {
    const PretendDriver driver;
    const Seeds seeds = target.seeds();
    for (const std::string& seed : seeds) {
      EXPECT_TRUE(target.run(Input(seed), kPatienceForSeeds)) << testing::PrintToString(seed);
    }
    int refused = 0;
    for (unsigned seed = first; seed != first + target.rounds; ++seed) {
      const std::string input = mutation(seeds, seed);
      const Step step(self,
                      fmt::format("seed {}, input {:02x}", seed, fmt::join(as_bytes(input), "")));
      refused += target.run(Input(input), kPatienceForMutations) ? 0 : 1;
    }
    EXPECT_GT(refused, 0) << "no mutation made a difference";
  });
}

}  // namespace
}  // namespace suite::fuzz
