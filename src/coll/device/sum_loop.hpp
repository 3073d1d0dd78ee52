// The inner loop with which a block sums one chunk of floats. It does what reduce() does for a sum
// or an average of aligned buffers, with the loads of all the ranks in flight at once.
#pragma once

#include "coll/device/reduce.hpp"
#include "coll/device/workspace.hpp"

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array's members are not device functions.
namespace wpl {

/// A user's buffer is accessed as streaming data, so that it does not evict the workspaces from L2.
struct SumOperands {
  const char* sources[Workspace::kMostRanks];  ///< By rank.
  char* output;
  std::uint32_t in_workspace;  ///< The mask of the sources that are not users' buffers.
  bool overwrites_sources;     ///< The result also goes over those.
  bool keeps_output;           ///< Peers are about to read the output.
};

template <class Team>
WPL_ON_GPU SumOperands& block_operands() {
  return Team::template of_block<SumOperands>();
}

WPL_ON_BOTH bool has_sum_loop(wpl_type type, wpl_reduction reduction) {
  return (type == WPL_TYPE_FLOAT16 || type == WPL_TYPE_BFLOAT16 || type == WPL_TYPE_FLOAT32 ||
          type == WPL_TYPE_COMPLEX64) &&
         reduction != WPL_REDUCTION_PRODUCT && reduction != WPL_REDUCTION_MIN &&
         reduction != WPL_REDUCTION_MAX;
}

/// Divisions are long. If they were inlined, a sum would miss the instruction cache at each jump
/// over them.
template <class ReduceTypes>
WPL_OUT_OF_LINE Pack16 average_of(Accumulator<ReduceTypes> sums, unsigned ranks) {
  return sums.finish(WPL_REDUCTION_AVERAGE, static_cast<int>(ranks));
}

/// `ranks` is at most kRanks, and more than half of that.
template <class ReduceTypes, unsigned kRanks, class Team>
WPL_OUT_OF_LINE void sum_among(Team team, unsigned ranks, bool averages, unsigned bytes) {
  constexpr unsigned kFitting = Workspace::kMostRanks / kRanks;
  constexpr unsigned kUnits = kFitting < Team::kUnitsInFlight ? kFitting : Team::kUnitsInFlight;
  using Batch = on_gpu::Batch<kUnits, unsigned, Team>;
  const SumOperands& operands = block_operands<Team>();
  const on_gpu::ThreadPlace place{team.thread(), team.threads()};
  Batch::for_each(place, bytes / 16, [&](const Batch& batch, unsigned origin) {
    const auto units_of = [&](const char* base) {
      return reinterpret_cast<Pack16*>(const_cast<char*>(base)) + origin;
    };
    const auto is_rank = [&](unsigned rank) { return rank <= kRanks / 2 || rank < ranks; };
    Pack16 loaded[kRanks][kUnits] = {};
    WPL_UNROLLED
    for (unsigned rank = 0; rank < kRanks; ++rank) {
      const Pack16* const from = is_rank(rank) ? units_of(operands.sources[rank]) : nullptr;
      if (is_rank(rank) && (!Team::kStreamsInput || (operands.in_workspace >> rank & 1) != 0)) {
        batch.template load_all<CacheHint::kFresh>(loaded[rank], from);
      } else if (is_rank(rank)) {
        batch.template load_all<CacheHint::kStreaming>(loaded[rank], from);
      }
    }
    Pack16(&results)[kUnits] = loaded[0];
    WPL_UNROLLED
    for (unsigned i = 0; i < kUnits; ++i) {
      Accumulator<ReduceTypes> sums;
      sums.widen(loaded[0][i]);
      WPL_UNROLLED
      for (unsigned rank = 1; rank < kRanks; ++rank) {
        if (is_rank(rank)) {
          Accumulator<ReduceTypes> more;
          more.widen(loaded[rank][i]);
          sums.add(more, WPL_REDUCTION_SUM);
        }
      }
      results[i] = averages ? average_of(sums, ranks) : sums.finish(WPL_REDUCTION_SUM, 0);
    }
    if (operands.keeps_output) {
      batch.template store<CacheHint::kNone>(units_of(operands.output), results);
    } else {
      batch.template store<CacheHint::kStreaming>(units_of(operands.output), results);
    }
    WPL_ROLLED
    for (unsigned rank = 0; operands.overwrites_sources && rank < ranks; ++rank) {
      if ((operands.in_workspace >> rank & 1) != 0) {
        batch.template store<CacheHint::kNone>(units_of(operands.sources[rank]), results);
      }
    }
  });
}

/// Sums the whole units of the block's operands, which must be aligned. It needs has_sum_loop().
template <class Team>
WPL_ON_GPU void sum_units(Team team, const WorkspacePlan& plan, unsigned ranks, unsigned bytes) {
  const bool averages = plan.reduction == WPL_REDUCTION_AVERAGE;
  const auto sum = [&](auto types) {
    using Types = decltype(types);
    ranks <= 2   ? sum_among<Types, 2>(team, ranks, averages, bytes)
    : ranks <= 4 ? sum_among<Types, 4>(team, ranks, averages, bytes)
    : ranks <= 8 ? sum_among<Types, 8>(team, ranks, averages, bytes)
                 : sum_among<Types, Workspace::kMostRanks>(team, ranks, averages, bytes);
  };
  plan.type == WPL_TYPE_FLOAT16    ? sum(ReduceTypes<Half, float>())
  : plan.type == WPL_TYPE_BFLOAT16 ? sum(ReduceTypes<Bfloat, float>())
                                   : sum(ReduceTypes<float>());
}

}  // namespace wpl
// NOLINTEND(modernize-avoid-c-arrays)
