// Reductions on streams of floats of 8 bits and of complex numbers, and pre-multiplied sums.
#include <cmath>
#include <deque>

#include "collective/trial.hpp"
#include "stream/stage.hpp"

namespace suite {
namespace {

class StreamReductions : public StageTest {};
INSTANTIATE_TEST_SUITE_P(, StreamReductions,
                         testing::ValuesIn(kStagePlatforms.begin(), kStagePlatforms.begin() + 3),
                         testing::PrintToStringParamName());

TEST_P(StreamReductions, AreRightForFloat8ComplexAndPremultipliedSums) {
  on_every_transport([](Stage& stage) {
    std::deque<Trial> trials;
    std::vector<std::string> names;
    for (const auto& [type, reduction] : every_reduction()) {
      if (type < WPL_TYPE_FLOAT8_E4M3 && reduction != WPL_REDUCTION_PREMULTIPLIED_SUM) {
        continue;
      }
      for (const std::uint64_t bytes : {80, 50'000}) {
        const std::size_t turn = trials.size() / 2 + trials.size() % 2;
        const Case what{.kind = static_cast<wpl_collective_kind>(WPL_COLLECTIVE_REDUCE + turn % 3),
                        .count = bytes / width_of(type) + 1,
                        .type = type,
                        .reduction = reduction,
                        .root = static_cast<int>(turn),
                        .memory = stage.gpu,
                        .in_place = (turn + stage.self.rank()) % 2 == 0,
                        .misalignment = turn % 4 == 1 ? 1UL : 0UL,
                        .factor_memory = turn % 5 < 2 ? Kind::kHost : stage.gpu};
        trials.emplace_back(what, stage.self.rank(), 2);
        names.push_back(what.name());
      }
    }
    stage.self.sync();
    for (const Trial& trial : trials) {
      stage.stream.run(trial.collective());
    }
    stage.finish_well();
    stage.self.sync();
    for (std::size_t i = 0; i < trials.size(); ++i) {
      const Step step(stage.self, names[i]);
      trials[i].check();
    }
  });
}

/// An element for each pair of floats of 8 bits: rank 0 has the first, and rank 1 the second.
using Float8Pairs = std::array<std::byte, 1 << 16>;

std::byte code_in_pair(std::size_t pair, int rank) {
  return static_cast<std::byte>(rank == 0 ? pair >> 8 : pair & 0xff);
}

Float8Pairs reduce_every_pair(wpl_type type, wpl_reduction reduction) {
  Float8Pairs results{};
  for (std::size_t pair = 0; pair < results.size(); ++pair) {
    std::array<Number, 2> values{};
    for (int rank = 0; rank < 2; ++rank) {
      const std::byte code = code_in_pair(pair, rank);
      values[rank] = decode(type, &code);
      if (reduction == WPL_REDUCTION_PREMULTIPLIED_SUM) {
        values[rank] = product_of(type, values[rank], factor_of(type, rank));
      }
    }
    const bool has_nan = std::isnan(values[0]) || std::isnan(values[1]);
    encode(type, has_nan ? NAN : reduction_of(type, reduction, values), &results[pair]);
  }
  return results;
}

TEST_P(StreamReductions, OfEveryPairOfFloat8sHaveTheHostsBits) {
  on_one_transport([](Stage& stage) {
    const int rank = stage.self.rank();
    OnGpu<Float8Pairs> on_gpu(stage.gpu, 1);
    for (const auto& each : every_reduction()) {
      const wpl_type type = each.first;
      const wpl_reduction reduction = each.second;
      if (type != WPL_TYPE_FLOAT8_E4M3 && type != WPL_TYPE_FLOAT8_E5M2) {
        continue;
      }
      const Step step(stage.self, fmt::format("type {}, reduction {}", type, reduction));
      Float8Pairs on_host{};
      for (std::size_t pair = 0; pair < on_host.size(); ++pair) {
        on_host[pair] = code_in_pair(pair, rank);
      }
      on_gpu.set(on_host);
      std::byte factor{};
      encode(type, factor_of(type, rank), &factor);
      const auto allreduce = [&](Float8Pairs* both) {
        wpl_collective made =
            warpline::allreduce({both, both->size(), static_cast<warpline::Type>(type)});
        made.op = reduction;
        made.factor = reduction == WPL_REDUCTION_PREMULTIPLIED_SUM ? &factor : nullptr;
        return made;
      };
      stage.comm.run(allreduce(&on_host));
      stage.stream.run(allreduce(on_gpu.at()));
      stage.finish_well();
      stage.self.sync();
      Float8Pairs from_gpu = on_gpu.get();
      Float8Pairs wanted = reduce_every_pair(type, reduction);
      for (std::size_t pair = 0; pair < wanted.size(); ++pair) {
        ASSERT_EQ(on_host[pair], wanted[pair]) << pair;
        ASSERT_EQ(from_gpu[pair], wanted[pair]) << pair;
      }
    }
  });
}

TEST_P(StreamReductions, CopyAFactorOfTheHostAndReadOneOfTheGpuAtEachReplay) {
  on_one_transport([](Stage& stage) {
    using Values = std::array<float, 5>;
    OnGpu<Values> values(stage.gpu, 2);
    OnGpu<float> factors(stage.gpu, 2);
    values.set({1, 2, 3, 4, 5});
    float on_host = 10;
    const wpl_collective sum =
        warpline::allreduce(std::span(values.at(0)->data(), 5), std::span(values.at(1)->data(), 5));
    const AppStream::Graph replay = stage.app_stream.capture([&] {
      stage.copy(factors.bytes(1), factors.bytes(0));
      stage.stream.run(warpline::premultiplied(sum, stage.is_first() ? &on_host : factors.at(1)));
    });
    on_host = 0;
    for (const float factor : {1.F, -0.5F, 7.F}) {
      factors.set(factor);
      stage.self.sync();
      replay();
      stage.finish_well();
      stage.self.sync();
      const float both = 10 + factor;
      EXPECT_EQ(values.get(1), (Values{both, 2 * both, 3 * both, 4 * both, 5 * both}));
    }
    expect_refusal([&] { stage.comm.run(warpline::premultiplied(sum, values.at(1)->data())); },
                   WPL_ERR_INVALID, {"`factor` lies in the output"});
  });
}

}  // namespace
}  // namespace suite
