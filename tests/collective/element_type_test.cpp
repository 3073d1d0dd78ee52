// Collectives count in the elements of their ranges, and ranks must agree on what those are.
#include <complex>
#include <cstring>

#include "collective/trial.hpp"
#include "harness/routes.hpp"

namespace suite {
namespace {

/// Its size is no power of two.
struct Particle {
  std::int32_t from;
  std::int32_t to;
  std::int32_t index;

  bool operator==(const Particle&) const = default;
};

struct Voxel {
  std::array<float, 3> position;
};

struct TwoFloats {
  float x;
  float y;
};

/// Rank r sends r + 1 particles to each rank.
std::vector<Particle> particles_between(int from, int to) {
  std::vector<Particle> particles;
  for (int index = 0; index <= from; ++index) {
    particles.push_back({from, to, index});
  }
  return particles;
}

template <class Value>
std::span<Value> fill_with(Payload& payload, Kind kind, const std::vector<Value>& values) {
  const std::span<std::byte> bytes = payload;
  memory(kind).write(bytes, [&](std::span<std::byte> image) {
    std::memcpy(image.data(), values.data(), image.size());
  });
  return {reinterpret_cast<Value*>(bytes.data()), values.size()};
}

template <class Value>
std::vector<Value> contents_of(std::span<Value> range, Kind kind) {
  std::vector<Value> values(range.size());
  memory(kind).read(std::as_writable_bytes(range), [&](std::span<std::byte> image) {
    std::memcpy(values.data(), image.data(), image.size());
  });
  return values;
}

TEST(CollectiveElements, ListsCountStructsInHostAndGpuMemory) {
  run({.ranks = 3, .gpu = Gpu::kDouble}, [](Rank& self) {
    constexpr std::uint64_t kRoom = 4;
    const std::uint64_t sent = self.rank() + 1;
    std::vector<Particle> mine;
    std::vector<Particle> wanted(3 * kRoom);
    for (int other = 0; other < 3; ++other) {
      std::ranges::copy(particles_between(self.rank(), other), std::back_inserter(mine));
      std::ranges::copy(particles_between(other, self.rank()), &wanted[(2 - other) * kRoom]);
    }
    const std::vector<std::uint64_t> numbers{sent,      sent,  sent, kRoom, kRoom, kRoom,
                                             2 * kRoom, kRoom, 0,    0,     0,     0};
    for (const Kind kind : {Kind::kHost, Kind::kDouble}) {
      Payload input(mine.size() * sizeof(Particle), kind);
      Payload output(wanted.size() * sizeof(Particle), kind);
      Payload list_memory(numbers.size() * sizeof(std::uint64_t), kind);
      const std::span arrived = fill_with(output, kind, std::vector<Particle>(wanted.size()));
      const std::span lists = fill_with(list_memory, kind, numbers);
      self.comm().run(warpline::alltoallv(fill_with(input, kind, mine), arrived,
                                          {.input_counts = lists.data(),
                                           .output_counts = &lists[3],
                                           .output_offsets = &lists[6],
                                           .received_counts = &lists[9]}));
      EXPECT_TRUE(contents_of(arrived, kind) == wanted);
      EXPECT_EQ(contents_of(lists.last(3), kind), (std::vector<std::uint64_t>{1, 2, 3}));
    }
  });
}

TEST(CollectiveElements, AnEmptyRangeStillHasItsType) {
  run({}, [](Rank& self) {
    std::vector<std::int16_t> input(self.rank() == 0 ? 2 : 0, 7);
    std::vector<std::int16_t> output(self.rank() == 1 ? 2 : 0);
    const std::array<std::uint64_t, 2> sent{0, input.size()};
    const std::array<std::uint64_t, 2> expected{output.size(), 0};
    self.comm().run(warpline::alltoallv(
        input, output, {.input_counts = sent.data(), .output_counts = expected.data()}));
    EXPECT_EQ(output, std::vector<std::int16_t>(output.size(), 7));
  });
}

TEST(CollectiveElements, StructsAreMovedWhole) {
  run_on_every_link({}, [](Rank& self) {
    for (const std::size_t part : {1, 5'000}) {
      std::vector<Particle> both(2 * part, {self.rank(), 0, 0});
      self.comm().run(warpline::alltoall(both));
      EXPECT_TRUE(both[part - 1].from == 0 && both[part].from == 1 && both.back().from == 1);
    }
    std::vector<Particle> odd(3);
    expect_refusal([&] { self.comm().run(warpline::allgather(odd)); }, WPL_ERR_INVALID,
                   {"has 3 elements", "each of 2 ranks"});
    expect_refusal([&] { self.comm().run(warpline::allreduce(odd)); }, WPL_ERR_INVALID,
                   {"Particle of 12 bytes cannot be reduced"});
  });
}

template <class Ours, class Theirs>
void expect_types_to_differ(Rank& self, Words words) {
  std::array<Ours, 2> ours{};
  std::array<Theirs, 2> theirs{};
  const std::array<std::uint64_t, 2> ones{1, 1};
  const warpline::Elements both = self.rank() == 0 ? warpline::Elements(ours) : theirs;
  for (const wpl_collective& collective :
       {warpline::broadcast(both, 0),
        warpline::alltoallv(both, {.input_counts = ones.data(), .output_counts = ones.data()})}) {
    const wpl_status status = wpl_collective_run(self.handle(), &collective);
    expect_invalid(status, {"disagree on the type"});
    expect_invalid(status, words);
  }
  EXPECT_THROW(std::ignore = warpline::alltoall(ours, theirs), warpline::Error);
}

TEST(CollectiveElements, TypesOfOneWidthDiffer) {
  run({}, [](Rank& self) {
    expect_types_to_differ<std::int16_t, std::uint16_t>(self, {"0 has int16", "1 has uint16"});
    expect_types_to_differ<bool, std::uint8_t>(self, {"0 has bool", "1 has uint8"});
    expect_types_to_differ<std::byte, bool>(self, {"0 has bytes", "1 has bool"});
    expect_types_to_differ<TwoFloats, std::complex<float>>(self, {"1 has complex64"});
    expect_types_to_differ<Particle, Voxel>(self, {"of 12 bytes", "another name or size"});
    try_out(self, {});
  });
}

static_assert(warpline::detail::type_of<__nv_fp8_e4m3>() == warpline::Type::kFloat8E4m3);
static_assert(warpline::detail::type_of<__nv_fp8_e5m2>() == warpline::Type::kFloat8E5m2);

TEST(CollectiveElements, ComplexNumbersAreSummedAndHaveARealFactor) {
  run({}, [](Rank& self) {
    using Complex = std::complex<double>;
    std::array values{Complex(1, self.rank()), Complex(0, -3)};
    self.comm().run(warpline::allreduce(values));
    EXPECT_EQ(values, (std::array{Complex(2, 1), Complex(0, -6)}));
    const double factor = self.rank() + 0.5;
    self.comm().run(warpline::premultiplied(warpline::allreduce(values), &factor));
    EXPECT_EQ(values, (std::array{Complex(4, 2), Complex(0, -12)}));

    const auto expect_refused = [](const wpl_collective& sum, const auto* given,
                                   const char* words) {
      try {
        std::ignore = warpline::premultiplied(sum, given);
        ADD_FAILURE() << "not refused: " << words;
      } catch (const warpline::Error& error) {
        EXPECT_NE(std::strstr(error.what(), words), nullptr) << error.what();
      }
    };
    const float narrow = 2;
    expect_refused(warpline::allreduce(values), &narrow, "the elements' type");
    expect_refused(warpline::allreduce(values), values.data(), "their reals");
    expect_refused(warpline::allreduce(values, warpline::Reduction::kAverage), &factor,
                   "only a sum");
    const wpl_collective uneven = warpline::allreduce(std::span(values).first(self.rank() + 1));
    expect_invalid(wpl_collective_run(self.handle(), &uneven), {"count", "0 has 1", "1 has 2"});
  });
}

TEST(CollectiveElements, TheCInterfaceTakesASizeAndAName) {
  run({}, [](Rank& self) {
    std::array<char, 12> bytes{};
    wpl_collective collective = warpline::broadcast(bytes, 0);
    collective.output_count = 2;
    collective.element_bytes = self.rank() == 0 ? 3 : 6;
    expect_invalid(wpl_collective_run(self.handle(), &collective), {"type", "elements of"});
    const std::string long_name(500, 'n');
    collective.type_name = long_name.c_str();
    expect_invalid(wpl_collective_run(self.handle(), &collective), {"type", "nnn... of"});
    collective.element_bytes = 6;
    expect_ok(wpl_collective_run(self.handle(), &collective));
    collective.type = WPL_TYPE_INT32;
    expect_invalid(wpl_collective_run(self.handle(), &collective), {"`element_bytes` is 6"});
  });
}

TEST(CollectiveOptions, SetTheBoundOnSmsOnlyIfTheyHaveOne) {
  const wpl_collective bounded = warpline::detail::with(warpline::barrier(), {.max_sms = 8});
  EXPECT_EQ(bounded.max_sms, 8);
  EXPECT_EQ(warpline::detail::with(bounded, {}).max_sms, 8);
}

TEST(CollectiveElements, TheFirstReleasesDescriptionStillWorks) {
  run({}, [](Rank& self) {
    std::array<int, 2> values{1, 2};
    wpl_collective old = warpline::allreduce(values);
    old.struct_bytes = 136;
    old.element_bytes = 99;  // These two stand for whatever follows the shorter struct.
    old.type_name = self.rank() == 0 ? "one" : "another";
    self.comm().run(old);
    self.comm().start(old).wait();
    EXPECT_EQ(values, (std::array{4, 8}));
  });
}

}  // namespace
}  // namespace suite
