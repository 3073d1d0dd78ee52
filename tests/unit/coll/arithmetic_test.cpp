#include "coll/host/arithmetic.hpp"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <numeric>

#include "collective/reference.hpp"

namespace wpl::coll {

void PrintTo(Instructions set, std::ostream* out) {
  *out << std::array{"Portable", "Avx2", "Avx512"}.at(static_cast<std::size_t>(set));
}

namespace {

using suite::Number;

class UnitArithmetic : public testing::TestWithParam<Instructions> {
 protected:
  void SetUp() override {
    if (GetParam() > best_instructions()) {
      GTEST_SKIP() << "the processor lacks these instructions";
    }
  }
};
INSTANTIATE_TEST_SUITE_P(, UnitArithmetic,
                         testing::Values(Instructions::kPortable, Instructions::kAvx2,
                                         Instructions::kAvx512),
                         testing::PrintToStringParamName());

TEST_P(UnitArithmetic, ReducesEveryTypeAtOddLengthsAndAddresses) {
  constexpr std::size_t kCount = 2'111;
  for (const auto& each : suite::every_reduction()) {
    const wpl_type type = each.first;
    const wpl_reduction reduction = each.second;
    const Arithmetic& arithmetic = Arithmetic::of(type, reduction, GetParam());
    const std::size_t count = kCount * arithmetic.components;
    const auto of = [&](int rank) {
      std::vector<std::byte> given = suite::contributions(type, reduction, rank, 0, kCount);
      if (reduction == WPL_REDUCTION_PREMULTIPLIED_SUM) {
        const wpl_type real = suite::real_type_of(type);
        std::uint64_t factor = 0;
        suite::encode(real, suite::factor_of(real, rank), reinterpret_cast<std::byte*>(&factor));
        arithmetic.premultiply(given.data(), given.data(), count, factor);
      }
      return given;
    };
    std::vector<std::byte> partials(1 + count * arithmetic.partial_bytes);
    std::vector<std::byte> last = of(2);
    arithmetic.reduce({&partials[1], true}, {of(0).data(), false}, {of(1).data(), false}, count, 3);
    arithmetic.reduce({last.data(), false}, {&partials[1], true}, {last.data(), false}, count, 3);
    EXPECT_TRUE(last == suite::reduced(type, reduction, 3, 0, kCount)) << type << ' ' << reduction;
  }
}

TEST_P(UnitArithmetic, WidensEveryFloat8Exactly) {
  for (const wpl_type type : {WPL_TYPE_FLOAT8_E4M3, WPL_TYPE_FLOAT8_E5M2}) {
    std::array<std::uint8_t, 256> codes{};
    std::array<float, 256> floats{};
    std::iota(codes.begin(), codes.end(), 0);
    const auto* const from = reinterpret_cast<const std::byte*>(codes.data());
    Arithmetic::of(type, WPL_REDUCTION_SUM, GetParam())
        .widen(reinterpret_cast<std::byte*>(floats.data()), from, codes.size(), 1);
    for (std::size_t i = 0; i < codes.size(); ++i) {
      const Number wanted = suite::decode(type, from + i);
      ASSERT_TRUE(std::isnan(wanted)
                      ? std::isnan(floats[i])
                      : floats[i] == wanted && std::signbit(floats[i]) == std::signbit(wanted))
          << type << ' ' << i;
    }
  }
}

// A result depends on a float's upper half, and on whether the lower is zero. Each upper half is
// tried with the least and the greatest lower ones, which include both neighbours of every tie.
TEST_P(UnitArithmetic, RoundsFloatsToTheNearestFloat8AndSaturates) {
  std::vector<float> floats;
  for (std::uint32_t upper = 0; upper < 1 << 16; ++upper) {
    for (const std::uint32_t lower : {0, 1, 0x8000, 0xffff}) {
      floats.push_back(std::bit_cast<float>(upper << 16 | lower));
    }
  }
  for (const wpl_type type : {WPL_TYPE_FLOAT8_E4M3, WPL_TYPE_FLOAT8_E5M2}) {
    std::vector<std::byte> codes(floats.size());
    Arithmetic::of(type, WPL_REDUCTION_SUM, GetParam())
        .finish(codes.data(), reinterpret_cast<std::byte*>(floats.data()), floats.size(), 1);
    for (std::size_t i = 0; i < floats.size(); ++i) {
      std::byte wanted{};
      suite::encode(type, floats[i], &wanted);
      ASSERT_EQ(codes[i], wanted) << type << ' ' << floats[i];
    }
  }
}

// Every half is widened, and comes back as it was. So do the floats on either side of each tie.
TEST_P(UnitArithmetic, ConvertsHalvesExactlyAndRoundsToEven) {
  for (const wpl_type type : {WPL_TYPE_FLOAT16, WPL_TYPE_BFLOAT16}) {
    const Arithmetic& arithmetic = Arithmetic::of(type, WPL_REDUCTION_SUM, GetParam());
    std::vector<std::uint16_t> halves(1 << 16);
    std::vector<float> floats(halves.size());
    std::iota(halves.begin(), halves.end(), 0);
    const auto bytes = [](auto& values) { return reinterpret_cast<std::byte*>(values.data()); };
    arithmetic.widen(bytes(floats), bytes(halves), halves.size(), 1);
    for (std::size_t i = 0; i < (1 << 16); ++i) {
      const Number wanted = suite::decode(type, bytes(halves) + 2 * i);
      ASSERT_TRUE(floats[i] == wanted || (std::isnan(wanted) && std::isnan(floats[i]))) << i;
      if (i % 5 == 0 && std::isfinite(floats[i])) {
        const float tie = floats[i] + (floats[i | 1] - floats[i & ~1U]) / 2;
        floats.insert(floats.end(), {tie, std::nextafter(tie, 0.F), std::nextafter(tie, 2 * tie)});
      }
    }
    floats.insert(floats.end(), {65519.F, 65520.F, 1e30F, std::numeric_limits<float>::max()});
    halves.resize(floats.size());
    arithmetic.finish(bytes(halves), bytes(floats), floats.size(), 1);
    for (std::size_t i = 0; i < floats.size(); ++i) {
      std::array<std::uint16_t, 1> wanted{};
      suite::encode(type, floats[i], bytes(wanted));
      ASSERT_TRUE(std::isnan(floats[i]) ? std::isnan(suite::decode(type, bytes(halves) + 2 * i))
                                        : halves[i] == wanted[0])
          << floats[i];
    }
  }
}

TEST_P(UnitArithmetic, TheLeastAndTheGreatestOfANanAreNans) {
  for (const wpl_reduction reduction : {WPL_REDUCTION_MIN, WPL_REDUCTION_MAX}) {
    std::array<float, 37> a{};
    std::array<float, 37> b{};
    for (std::size_t i = 0; i < a.size(); ++i) {
      (i % 2 == 0 ? a : b)[i] = NAN;
    }
    auto* const to = reinterpret_cast<std::byte*>(a.data());
    Arithmetic::of(WPL_TYPE_FLOAT32, reduction, GetParam())
        .combine(to, to, reinterpret_cast<std::byte*>(b.data()), a.size());
    EXPECT_TRUE(std::all_of(a.begin(), a.end(), [](float value) { return std::isnan(value); }));
  }
}

}  // namespace
}  // namespace wpl::coll
