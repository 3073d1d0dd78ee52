#include <gtest/gtest.h>

#include <array>
#include <map>
#include <numeric>
#include <random>
#include <set>

#include "base/list_table.hpp"
#include "base/small_copy.hpp"

namespace wpl {
namespace {

struct Item {
  Hook<Item> hook{};
  std::uint64_t number = 0;
  std::uint64_t word = 0;
  bool in_table = false;
};

TEST(UnitListTable, AgreesWithAModelThroughGrowthAndRemoval) {
  constexpr std::uint64_t kKeys = 700;
  std::vector<Item> items(2000);
  ListTable<Item, &Item::hook> table;
  std::map<std::uint64_t, std::set<std::uint64_t>> model;
  std::mt19937_64 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp): the run must repeat.
  // Keys that differ only in their high bits are the ones that a poor hash would pile up.
  const auto key = [](std::uint64_t word) { return ListKey{word << 40, 3}; };
  for (int step = 0; step < 200'000; ++step) {
    const std::uint64_t number = random() % items.size();
    Item& item = items[number];
    if (item.in_table) {
      table.remove(key(item.word), item);
      model[item.word].erase(number);
    } else {
      item.number = number;
      item.word = random() % kKeys;
      table.reserve_one();
      table.insert(key(item.word), item);
      model[item.word].insert(number);
    }
    item.in_table = !item.in_table;

    const std::uint64_t word = random() % kKeys;
    std::vector<std::uint64_t> found;
    table.find(key(word)).list.for_each([&](const Item& each) { found.push_back(each.number); });
    ASSERT_EQ(found, std::vector(model[word].begin(), model[word].end())) << "step " << step;
  }
}

TEST(UnitSmallCopy, CopiesExactlyItsBytes) {
  std::array<unsigned char, 64> from{};
  std::iota(from.begin(), from.end(), 1);
  for (std::size_t bytes = 0; bytes <= 48; ++bytes) {
    std::array<unsigned char, 64> to{};
    std::array<unsigned char, 64> expected{};
    std::copy_n(from.begin() + 1, bytes, expected.begin() + 3);
    copy_small(reinterpret_cast<std::byte*>(to.data() + 3),
               reinterpret_cast<const std::byte*>(from.data() + 1), bytes);
    EXPECT_EQ(to, expected) << bytes;
  }
}

}  // namespace
}  // namespace wpl
