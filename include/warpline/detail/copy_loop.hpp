// The loop with which GPU threads copy memory, for the library's kernels and for the teams.
#pragma once

#include <warpline/detail/team.hpp>

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array's members are not device functions.
namespace warpline::device::detail {

/// The widest unit that one instruction loads or stores.
#ifdef __CUDACC__
using Pack16 = uint4;
#else
struct alignas(16) Pack16 {
  std::uint32_t words[4];
};
#endif

/// Any hint but kNone needs an address in global memory.
enum class CacheHint {
  kNone,
  kFresh,      ///< A load bypasses L1, so it sees what others have written since the kernel began.
  kStreaming,  ///< The data is the first to be evicted from L2. Nobody else may be writing it.
};

template <CacheHint kHint, class Unit>
WPL_ON_GPU Unit load_unit(const Unit* from) {
#ifdef __CUDA_ARCH__
  if (kHint != CacheHint::kNone) {
    return kHint == CacheHint::kFresh ? __ldcv(from) : __ldcs(from);
  }
#endif
  return *from;
}

template <CacheHint kHint, class Unit>
WPL_ON_GPU void store_unit(Unit* to, Unit value) {
#ifdef __CUDA_ARCH__
  if (kHint == CacheHint::kStreaming) {
    return __stcs(to, value);
  }
#endif
  *to = value;
}

/// Says at which address to access a range. This one changes nothing. The collective kernel gives
/// its Team instead, which in the tests translates a GPU's addresses to the CPU's.
struct DirectReach {
  static WPL_ON_GPU const void* reach(const void* address, Word /*bytes*/) { return address; }
  static WPL_ON_GPU void* reach_to_store(void* address, Word /*bytes*/) { return address; }
};

/// A thread's place in its team, and that team's place among those that share a copy.
struct ThreadPlace {
  unsigned thread;
  unsigned threads;
  unsigned team = 0;
  unsigned teams = 1;
};

/// Up to `kUnits` units that one thread has in flight at once: those from `first` up to `end`,
/// `step` apart. The step is a team's width, so that a warp's accesses coalesce.
template <unsigned kUnits, class Offset, class Reach = DirectReach>
struct Batch {
  /// Calls visit(batch, origin) with each of this thread's batches of `count` units. The batch
  /// counts from the unit `origin`, which is 0 if Offset is a Word. With a 32-bit Offset each batch
  /// counts from its own start. Which of the two takes fewer registers depends on the kernel.
  template <class Index, class Visit>
  static WPL_ON_GPU void for_each(ThreadPlace place, Index count, Visit visit) {
    const Index tile = kUnits * place.threads;
    WPL_ROLLED
    for (Index at = place.team * tile + place.thread; at < count; at += place.teams * tile) {
      if constexpr (sizeof(Offset) == sizeof(Word)) {
        visit(Batch{at, place.threads, count}, Index{0});
      } else {
        const bool is_cut = sizeof(Index) > sizeof(Offset) && count - at > tile;
        visit(Batch{0, place.threads, static_cast<Offset>(is_cut ? tile : count - at)}, at);
      }
    }
  }

  /// The units that lie past the end keep their values.
  template <CacheHint kHint, class Unit>
  WPL_ON_GPU void load(Unit (&units)[kUnits], const Unit* base) const {
    Offset at = first;
    WPL_UNROLLED
    for (unsigned i = 0; i < kUnits; ++i, at += step) {
      if (at < end) {
        const void* const from = Reach::reach(base + at, sizeof(Unit));
        units[i] = load_unit<kHint>(static_cast<const Unit*>(from));
      }
    }
  }

  /// For a batch that is not empty. The units past the end get the first one's value. Loads with no
  /// condition take far fewer instructions in a function that is not inlined.
  template <CacheHint kHint, class Unit>
  WPL_ON_GPU void load_all(Unit (&units)[kUnits], const Unit* base) const {
    Offset at = first;
    WPL_UNROLLED
    for (unsigned i = 0; i < kUnits; ++i, at += step) {
      const void* const from = Reach::reach(base + (at < end ? at : first), sizeof(Unit));
      units[i] = load_unit<kHint>(static_cast<const Unit*>(from));
    }
  }

  template <CacheHint kHint, class Unit>
  WPL_ON_GPU void store(Unit* base, const Unit (&units)[kUnits]) const {
    Offset at = first;
    WPL_UNROLLED
    for (unsigned i = 0; i < kUnits; ++i, at += step) {
      if (at < end) {
        void* const to = Reach::reach_to_store(base + at, sizeof(Unit));
        store_unit<kHint>(static_cast<Unit*>(to), units[i]);
      }
    }
  }

  Offset first;
  unsigned step;
  Offset end;
};

/// How a copy moves the bytes before its first aligned unit and after its last.
enum class Edges {
  kLooped,     ///< The copy's loop moves them, which suits a team of any size.
  kPerThread,  ///< Each takes one thread of the first team, which must have at least 32.
};

/// A copy between ranges that do not overlap, with `kLoads` loads in flight for each thread. All
/// the threads call with the same arguments, and do not wait for each other.
template <unsigned kLoads, class Offset, CacheHint kLoadHint,
          CacheHint kStoreHint = CacheHint::kNone, class Reach = DirectReach>
struct CopyLoop {
  /// Copies at any alignment, in the widest unit in which both addresses have the same offset.
  template <Edges kEdges>
  WPL_ON_GPU void copy(char* to, const char* from, Word bytes) const {
    const Word skew = reinterpret_cast<Word>(to) ^ reinterpret_cast<Word>(from);
    // Looped edges are slow, so a copy that would be all edge takes the narrower unit.
    if (skew % 16 == 0 && (kEdges == Edges::kPerThread || bytes >= 16)) {
      copy_as<Pack16, kEdges>(to, from, bytes);
    } else if (skew % 4 == 0) {
      copy_as<unsigned, kEdges>(to, from, bytes);
    } else {
      copy_units(to, from, bytes);
    }
  }

  template <class Unit, class Index>
  WPL_ON_GPU void copy_units(Unit* to, const Unit* from, Index count) const {
    Batch<kLoads, Offset, Reach>::for_each(place, count, [&](const auto& batch, Index origin) {
      Unit units[kLoads] = {};
      batch.template load<kLoadHint>(units, from + origin);
      batch.template store<kStoreHint>(to + origin, units);
    });
  }

  ThreadPlace place;

 private:
  template <class Unit, Edges kEdges>
  WPL_ON_GPU void copy_as(char* to, const char* from, Word bytes) const {
    const Word to_boundary = (Word{0} - reinterpret_cast<Word>(to)) % sizeof(Unit);
    const Word head = to_boundary < bytes ? to_boundary : bytes;
    const Word units = (bytes - head) / sizeof(Unit);
    const Word tail = head + units * sizeof(Unit);
    if (kEdges == Edges::kPerThread && place.team == 0 && place.thread < 2 * sizeof(Unit)) {
      const bool in_head = place.thread < sizeof(Unit);
      const Word at = in_head ? place.thread : tail + place.thread - sizeof(Unit);
      if (at < (in_head ? head : bytes)) {
        const char byte =
            load_unit<kLoadHint>(static_cast<const char*>(Reach::reach(from + at, 1)));
        store_unit<kStoreHint>(static_cast<char*>(Reach::reach_to_store(to + at, 1)), byte);
      }
    }
    copy_units(reinterpret_cast<Unit*>(to + head), reinterpret_cast<const Unit*>(from + head),
               units);
    if (kEdges == Edges::kLooped) {
      copy_units(to, from, head);
      copy_units(to + tail, from + tail, bytes - tail);
    }
  }
};

}  // namespace warpline::device::detail
// NOLINTEND(modernize-avoid-c-arrays)
