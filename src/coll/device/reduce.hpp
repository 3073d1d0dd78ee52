// How a kernel reduces GPU memory, for every type and reduction, and serves the reduce queue.
#pragma once

#include <warpline/detail/job_queue.hpp>

#include "coll/device/pack16.hpp"
#include "coll/device/reduce_queue.hpp"
#include "coll/elements.hpp"

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array's members are not device functions.
namespace wpl {

/// The partial results for the elements of one Unit.
template <class ReduceTypes, class Unit = Pack16>
struct Accumulator {
  using Element = typename ReduceTypes::Element;
  using Partial = typename ReduceTypes::Partial;
  static constexpr unsigned kUnitBytes = sizeof(Unit);
  static constexpr unsigned kCount = kUnitBytes / sizeof(Element);
  static constexpr bool kIsWider = sizeof(Partial) != sizeof(Element);

  static WPL_ON_GPU on_gpu::Word width(bool is_partial) {
    return is_partial ? sizeof(Partial) : sizeof(Element);
  }

  /// `count` is how many elements remain at `from`, which may be fewer than kCount.
  WPL_ON_GPU void load(const char* from, bool is_partial, on_gpu::Word count) {
    if (kIsWider && is_partial) {
      load_values(partials, from, count * sizeof(Partial));
      return;
    }
    Pack16 elements[1];
    load_values(elements, from, count * sizeof(Element));
    widen(elements[0]);
  }

  WPL_ON_GPU void widen(Unit loaded) {
    Element elements[kCount];
    memcpy(elements, &loaded, sizeof loaded);
    WPL_UNROLLED
    for (unsigned i = 0; i < kCount; ++i) {
      partials[i] = ReduceTypes::widen(elements[i]);
    }
  }

  WPL_ON_GPU void add(const Accumulator& other, wpl_reduction reduction) {
    WPL_UNROLLED
    for (unsigned i = 0; i < kCount; ++i) {
      partials[i] = combine(reduction, partials[i], other.partials[i]);
    }
  }

  [[nodiscard]] WPL_ON_GPU Unit finish(wpl_reduction reduction, int ranks) const {
    constexpr bool kMayAverage = kIsWider || std::is_floating_point_v<Partial>;
    Element elements[kCount];
    WPL_UNROLLED
    for (unsigned i = 0; i < kCount; ++i) {
      elements[i] =
          kMayAverage && is_average(reduction)
              ? ReduceTypes::divide(partials[i], ranks, reduction == WPL_REDUCTION_WRAPPED_AVERAGE)
              : ReduceTypes::narrow(partials[i]);
    }
    Unit finished;
    memcpy(&finished, elements, sizeof finished);
    return finished;
  }

  Partial partials[kCount];
};

// ---- Tiles -------------------------------------------------------------------------------------

/// Returns the arguments of the block's current reduction. They are in shared memory, since on the
/// stack each thread's copy would be spilled.
template <class Team>
WPL_ON_GPU ReduceArgs& block_reduce_args() {
  return Team::template of_block<ReduceArgs>();
}

/// Reduces the elements from `first` up to `end`.
template <class ReduceTypes, class Team>
WPL_ON_GPU void reduce_as(Team team, const ReduceArgs& args, on_gpu::Word first, on_gpu::Word end) {
  using on_gpu::Word;
  using Values = Accumulator<ReduceTypes>;
  const auto reduction = static_cast<wpl_reduction>(args.reduction);
  WPL_ROLLED
  for (Word at = first + team.thread() * Values::kCount; at < end;
       at += team.threads() * Values::kCount) {
    const auto address = [&](Word base, bool is_partial) {
      return static_cast<char*>(
          Team::reach(on_gpu::as_pointer<char>(base + at * Values::width(is_partial)),
                      (end - at) * Values::width(is_partial)));
    };
    Values sums{};
    WPL_ROLLED
    for (Word place = 0; place <= args.sources; ++place) {
      const bool is_partial =
          (args.flags & (place == args.own_place ? ReduceArgs::kOwnIsPartial
                                                 : ReduceArgs::kSourcesArePartial)) != 0;
      Values next;
      next.load(address(args.operand(place), is_partial), is_partial, end - at);
      if (place == 0) {
        sums = next;
      } else {
        sums.add(next, reduction);
      }
    }
    if ((args.flags & ReduceArgs::kToIsPartial) != 0) {
      store_values(address(args.to, true), sums.partials, (end - at) * Values::width(true));
      continue;
    }
    const Pack16 result[1] = {sums.finish(reduction, static_cast<int>(args.ranks))};
    const Word copies = (args.flags & ReduceArgs::kOverwritesSources) != 0 ? args.sources : 0;
    WPL_ROLLED
    for (Word i = 0; i <= copies; ++i) {
      store_values(address(i == 0 ? args.to : args.first_source + (i - 1) * args.stride, false),
                   result, (end - at) * Values::width(false));
    }
  }
}

/// Dispatches on the type. It is not inlined, since it is long.
template <class Team>
WPL_OUT_OF_LINE void reduce(Team team, on_gpu::Word first, on_gpu::Word end) {
  const ReduceArgs& args = block_reduce_args<Team>();
  visit_types(static_cast<wpl_type>(args.type), static_cast<wpl_reduction>(args.reduction),
              [&](auto types) { reduce_as<decltype(types)>(team, args, first, end); });
}

/// Reduces one tile of the reduce queue. Returns false if the team got none.
template <class Team>
WPL_ON_GPU bool try_reduce(Team team, const ReduceQueue& queue) {
  using on_gpu::Word;
  constexpr unsigned kWords = sizeof(ReduceArgs) / sizeof(Word);
  auto* const copy = reinterpret_cast<Word*>(&queue.counters->args);
  const auto fetch_args = [&] {
    Word words[kWords];
    WPL_UNROLLED
    for (unsigned i = 0; i < kWords; ++i) {
      words[i] = Team::load(reinterpret_cast<const Word*>(&queue.control->args) + i);
    }
    WPL_UNROLLED
    for (unsigned i = 0; i < kWords; ++i) {
      Team::store(copy + i, words[i]);
    }
    Team::fence_gpu();
  };
  Word taken = 0;
  if (team.is_leader()) {
    taken = on_gpu::try_take_job<Team>(&queue.counters->claims, &queue.control->posted, fetch_args);
    Team::fence_gpu();
  }
  if ((taken = team.broadcast(taken)) == 0) {
    return false;
  }
  ReduceArgs& args = block_reduce_args<Team>();
  for (unsigned i = team.thread(); i < kWords; i += team.threads()) {
    reinterpret_cast<Word*>(&args)[i] = Team::load(copy + i);
  }
  team.sync();
  const Word first = (taken - 1 - args.first_tile) * args.tile_elements;
  const Word end =
      args.count - first < args.tile_elements ? args.count : first + args.tile_elements;
  if ((args.flags & ReduceArgs::kPremultiplies) != 0) {
    copy_premultiplied(team, on_gpu::as_pointer<char>(args.to + first),
                       on_gpu::as_pointer<char>(args.own + first), end - first,
                       static_cast<wpl_type>(args.type), args.factor);
  } else {
    reduce(team, first, end);
  }
  team.sync();
  if (team.is_leader()) {
    Team::fence_system();
    if (Team::add(&queue.counters->finished, 1) + 1 == args.end_tile) {
      Team::fence_system();  // The acquire is in GpuReducer::try_drain.
      Team::store(&queue.control->done, args.end_tile);
    }
  }
  return true;
}

}  // namespace wpl
// NOLINTEND(modernize-avoid-c-arrays)
