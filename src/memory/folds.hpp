// How the library's kernels reduce GPU memory, and wait for a collective, for any kind of Team.
//
// The host posts one order at a time, cut into tiles. Any block takes the next tile, so none
// depends on another being resident.
#pragma once

#include "memory/elements.hpp"
#include "memory/steps.hpp"

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array's members are not device functions.
namespace wpl {

/// `to` is `own` combined with each of the sources in turn.
struct FoldOrder {
  enum Flag : on_gpu::Word { kToIsPartial = 1, kOwnIsPartial = 2, kSourcesArePartial = 4 };

  on_gpu::Word to;
  on_gpu::Word own;
  on_gpu::Word first_source;
  on_gpu::Word stride;
  on_gpu::Word sources;
  on_gpu::Word count;
  on_gpu::Word flags;
  on_gpu::Word type;
  on_gpu::Word reduction;
  on_gpu::Word ranks;
  on_gpu::Word first_tile;  ///< Tiles are numbered across orders.
  on_gpu::Word tile_count;  ///< In elements, a multiple of 16.
};

/// In pinned memory.
struct FoldBoard {
  alignas(128) on_gpu::Word posted;  ///< Both count tiles.
  alignas(128) on_gpu::Word done;
  alignas(128) FoldOrder order;
};

/// In GPU memory.
struct FoldCounters {
  on_gpu::JobCounters taking;
  on_gpu::Word finished;
};

struct FoldDesk {
  FoldBoard* board;
  FoldCounters* counters;
};

/// One block has the port run a collective, and all do its copies and folds until it has ended.
/// With no port, they do the tiles that have been posted, and leave.
struct CollectiveLaunch {
  on_gpu::PortHandle port;
  Mark mark;
  on_gpu::Command command;
  FoldDesk desk;             ///< Null if it has no folds.
  on_gpu::Scratch* scratch;  ///< If there are several blocks.
};

// ---- Sixteen bytes at a time -------------------------------------------------------------------

struct alignas(16) Sixteen {
  on_gpu::Word low;
  on_gpu::Word high;
};

#ifdef __CUDACC__
#define WPL_SELDOM __device__ __noinline__ inline
#define WPL_UNROLLED _Pragma("unroll")
#else
#define WPL_SELDOM inline
#define WPL_UNROLLED
#endif

// Others write what these load while the kernel runs, so they go past the first cache.

WPL_SELDOM Sixteen load_bytewise(const char* from, on_gpu::Word bytes) {
  Sixteen loaded{0, 0};
  for (unsigned i = 0; i < 16 && i < bytes; ++i) {
    const on_gpu::Word byte =
        static_cast<const volatile unsigned char*>(static_cast<const void*>(from))[i];
    (i < 8 ? loaded.low : loaded.high) |= byte << i % 8 * 8;
  }
  return loaded;
}

WPL_SELDOM void store_bytewise(char* to, Sixteen value, on_gpu::Word bytes) {
  for (unsigned i = 0; i < 16 && i < bytes; ++i) {
    to[i] = static_cast<char>((i < 8 ? value.low : value.high) >> i % 8 * 8);
  }
}

WPL_ON_GPU bool is_whole(const char* address, on_gpu::Word bytes) {
  return bytes >= 16 && reinterpret_cast<on_gpu::Word>(address) % 16 == 0;
}

/// Those of the values that start before `bytes` are loaded, and the rest are zero.
template <class Value, unsigned kCount>
WPL_ON_GPU void load_values(Value (&values)[kCount], const char* from, on_gpu::Word bytes) {
  Sixteen loaded[sizeof values / 16];
  WPL_UNROLLED
  for (unsigned at = 0; at < sizeof values; at += 16) {
    const on_gpu::Word left = at < bytes ? bytes - at : 0;
    if (!is_whole(from + at, left)) {
      loaded[at / 16] = load_bytewise(from + at, left);
      continue;
    }
#ifdef __CUDA_ARCH__
    loaded[at / 16] = same_bits<Sixteen>(__ldcv(reinterpret_cast<const uint4*>(from + at)));
#else
    memcpy(&loaded[at / 16], from + at, 16);
#endif
  }
  memcpy(values, loaded, sizeof values);
}

template <class Value, unsigned kCount>
WPL_ON_GPU void store_values(char* to, const Value (&values)[kCount], on_gpu::Word bytes) {
  Sixteen stored[sizeof values / 16];
  memcpy(stored, values, sizeof values);
  WPL_UNROLLED
  for (unsigned at = 0; at < sizeof values; at += 16) {
    const on_gpu::Word left = at < bytes ? bytes - at : 0;
    if (is_whole(to + at, left)) {
      *reinterpret_cast<Sixteen*>(to + at) = stored[at / 16];
    } else {
      store_bytewise(to + at, stored[at / 16], left);
    }
  }
}

/// The partial results for sixteen bytes of elements.
template <class Form>
struct Pack {
  using Element = typename Form::Element;
  using Partial = typename Form::Partial;
  static constexpr unsigned kCount = 16 / sizeof(Element);
  static constexpr bool kIsWider = sizeof(Partial) != sizeof(Element);

  static WPL_ON_GPU on_gpu::Word width(bool is_partial) {
    return is_partial ? sizeof(Partial) : sizeof(Element);
  }

  /// `count` elements are left from there on.
  WPL_ON_GPU void load(const char* from, bool is_partial, on_gpu::Word count) {
    if (kIsWider && is_partial) {
      load_values(partials, from, count * sizeof(Partial));
      return;
    }
    Element elements[kCount];
    load_values(elements, from, count * sizeof(Element));
    WPL_UNROLLED
    for (unsigned i = 0; i < kCount; ++i) {
      partials[i] = Form::widen(elements[i]);
    }
  }

  WPL_ON_GPU void add(const Pack& other, wpl_reduction reduction) {
    WPL_UNROLLED
    for (unsigned i = 0; i < kCount; ++i) {
      partials[i] = combine(reduction, partials[i], other.partials[i]);
    }
  }

  WPL_ON_GPU void finish(char* to, on_gpu::Word count, wpl_reduction reduction, int ranks) const {
    constexpr bool kMayAverage = kIsWider || std::is_floating_point_v<Partial>;
    Element elements[kCount];
    WPL_UNROLLED
    for (unsigned i = 0; i < kCount; ++i) {
      elements[i] = Form::narrow(kMayAverage && reduction == WPL_AVERAGE
                                     ? partials[i] / static_cast<Partial>(ranks)
                                     : partials[i]);
    }
    store_values(to, elements, count * sizeof(Element));
  }

  Partial partials[kCount];
};

// ---- Tiles -------------------------------------------------------------------------------------

template <class Form, class Team>
WPL_ON_GPU void fold_tile(Team team, const FoldOrder& order, on_gpu::Word tile) {
  using on_gpu::Word;
  using Values = Pack<Form>;
  const auto reduction = static_cast<wpl_reduction>(order.reduction);
  const Word first = tile * order.tile_count;
  const Word count =
      order.count - first < order.tile_count ? order.count - first : order.tile_count;
  const auto address = [&](Word base, bool is_partial, Word at) {
    return static_cast<char*>(
        Team::reach(on_gpu::as_pointer<char>(base + (first + at) * Values::width(is_partial)),
                    (count - at) * Values::width(is_partial)));
  };
  for (Word at = team.thread() * Values::kCount; at < count;
       at += team.threads() * Values::kCount) {
    Values sums{};
    for (Word source = 0; source <= order.sources; ++source) {
      const bool is_partial = (order.flags & (source == 0 ? FoldOrder::kOwnIsPartial
                                                          : FoldOrder::kSourcesArePartial)) != 0;
      const Word base = source == 0 ? order.own : order.first_source + (source - 1) * order.stride;
      Values next;
      next.load(address(base, is_partial, at), is_partial, count - at);
      if (source == 0) {
        sums = next;
      } else {
        sums.add(next, reduction);
      }
    }
    if ((order.flags & FoldOrder::kToIsPartial) != 0) {
      store_values(address(order.to, true, at), sums.partials, (count - at) * Values::width(true));
    } else {
      sums.finish(address(order.to, false, at), count - at, reduction,
                  static_cast<int>(order.ranks));
    }
  }
}

/// False if there was none.
template <class Team>
WPL_ON_GPU bool try_fold(Team team, const FoldDesk& desk) {
  using on_gpu::Word;
  Word taken = 0;
  if (team.is_leader()) {
    taken = on_gpu::try_take_job<Team>({nullptr, &desk.counters->taking},
                                       Team::load_acquire(&desk.board->posted));
  }
  if ((taken = team.share(taken)) == 0) {
    return false;
  }
  constexpr unsigned kWords = sizeof(FoldOrder) / sizeof(Word);
  Word words[kWords] = {};
  Word posted = 0;
  if (team.is_leader()) {
    // The tile may be of a later order than the count that was just read.
    posted = Team::load_acquire(&desk.board->posted);
    WPL_UNROLLED
    for (unsigned i = 0; i < kWords; ++i) {
      words[i] = Team::load(reinterpret_cast<const Word*>(&desk.board->order) + i);
    }
  }
  WPL_UNROLLED
  for (Word& word : words) {
    word = team.share(word);
  }
  FoldOrder order;
  memcpy(&order, words, sizeof order);
  visit_form(
      static_cast<wpl_type>(order.type), static_cast<wpl_reduction>(order.reduction),
      [&](auto form) { fold_tile<decltype(form)>(team, order, taken - 1 - order.first_tile); });
  team.sync();
  if (team.is_leader()) {
    Team::fence_system();
    if (Team::add(&desk.counters->finished, 1) + 1 == posted) {
      Team::fence_system();  // The acquire is in GpuFolder::try_drain.
      Team::store(&desk.board->done, posted);
    }
  }
  return true;
}

// ---- The kernel --------------------------------------------------------------------------------

/// A block's part in a collective on a stream.
class Attendant {
 public:
  template <class Team>
  WPL_ON_GPU Attendant(Team team, const CollectiveLaunch& launch, BlockPlace block)
      : launch_(launch),
        block_(block),
        leads_(block.count == 1 ||
               team.share(team.is_leader() && Team::add(&launch.scratch->arrivals, 1) == 0) != 0),
        flight_(on_gpu::take_off<Team>(launch.command.verb, WPL_ANY_SOURCE, 0,
                                       launch.command.timeout_us)) {
    if (leads_ && launch.port.board != nullptr) {
      on_gpu::post(team, launch.port, flight_, launch.command);
    }
  }

  /// Does a copy, if there is one. False once the collective has ended.
  template <class Team>
  WPL_ON_GPU bool attend(Team team) {
    Team::pause();
    if (leads_) {
      on_gpu::wait(team, launch_.port, flight_, on_gpu::Answered(), /*once*/ true);
      return !on_gpu::has_ended(flight_);
    }
    on_gpu::try_do_job(team, launch_.port.worklist);
    return team.share(team.is_leader() ? Team::load(&launch_.scratch->ending) : 0) == 0;
  }

  template <class Team>
  WPL_ON_GPU void leave(Team team) const {
    on_gpu::Scratch* const scratch = launch_.scratch;
    if (block_.count > 1 && team.is_leader()) {
      if (leads_) {
        Team::store(&scratch->ending, 1);
      }
      if (on_gpu::arrive<Team>({block_.index, block_.count, &scratch->reports}, false) !=
          on_gpu::kEarly) {
        Team::store(&scratch->ending, 0);
        Team::store(&scratch->arrivals, 0);
      }
    }
    leave_mark(team, launch_.mark, block_);
  }

 private:
  const CollectiveLaunch& launch_;
  const BlockPlace block_;
  const bool leads_;
  on_gpu::Flight flight_;
};

// It folds in one place only, since that code is long.
template <class Team>
WPL_ON_GPU void run(Team team, const CollectiveLaunch& launch, BlockPlace block) {
  const bool only_folds = launch.port.board == nullptr;
  Attendant attendant(team, launch, only_folds ? BlockPlace{0, 1} : block);
  for (bool stays = true; stays;) {
    const bool folded = launch.desk.board != nullptr && try_fold(team, launch.desk);
    stays = folded || (!only_folds && attendant.attend(team));
  }
  attendant.leave(team);
}

}  // namespace wpl
// NOLINTEND(modernize-avoid-c-arrays)
