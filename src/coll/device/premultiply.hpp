// The first step of a pre-multiplied sum on a GPU: a rank multiplies its elements by its factor.
#pragma once

#include "coll/device/pack16.hpp"
#include "coll/elements.hpp"

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array's members are not device functions.
namespace wpl {

/// A rank's factor: one element, or for a complex type one real.
struct Factor {
  on_gpu::Word bits;    ///< Its first bytes are the factor, unless there is an address.
  const char* address;  ///< In GPU memory, at any alignment, or null.
};

/// Returns the factor as the first bytes of a word.
template <class Team>
WPL_ON_GPU on_gpu::Word read_factor(Factor factor, wpl_type type) {
  if (factor.address == nullptr) {
    return factor.bits;
  }
  const unsigned bytes = visit_types(type, WPL_REDUCTION_SUM, [](auto types) -> unsigned {
    return sizeof(typename decltype(types)::Element);
  });
  return same_bits<on_gpu::Word>(
      load_unaligned(static_cast<const char*>(Team::reach(factor.address, bytes)), bytes));
}

/// Multiplies each element of `unit`. It is not inlined, so that a kernel has the code for each
/// type only once.
inline WPL_OUT_OF_LINE Pack16 premultiplied(Pack16 unit, wpl_type type, on_gpu::Word factor_bits) {
  return visit_types(type, WPL_REDUCTION_SUM, [&](auto types) {
    using Types = decltype(types);
    using Element = typename Types::Element;
    Element elements[sizeof unit / sizeof(Element)];
    memcpy(elements, &unit, sizeof unit);
    WPL_UNROLLED
    for (Element& element : elements) {
      element = Types::multiply(element, same_bits<Element>(factor_bits));
    }
    memcpy(&unit, elements, sizeof unit);
    return unit;
  });
}

/// Stores at `to` the elements of `from`, multiplied by the factor. The two ranges are the same or
/// do not overlap, and need no alignment. All the threads call with the same arguments, and do not
/// wait for each other.
template <class Team>
WPL_OUT_OF_LINE void copy_premultiplied(Team team, char* to, const char* from, on_gpu::Word bytes,
                                        wpl_type type, Factor factor) {
  using on_gpu::Word;
  constexpr unsigned kUnits = 4;
  using Units = on_gpu::Batch<kUnits, unsigned, Team>;
  const Word factor_bits = read_factor<Team>(factor, type);
  const bool is_aligned = (reinterpret_cast<Word>(to) | reinterpret_cast<Word>(from)) % 16 == 0;
  const Word whole_units = is_aligned ? bytes / 16 : 0;
  Units::for_each(
      {team.thread(), team.threads()}, whole_units, [&](const Units& batch, Word origin) {
        Pack16 units[kUnits] = {};
        batch.template load<CacheHint::kFresh>(units,
                                               reinterpret_cast<const Pack16*>(from) + origin);
        WPL_UNROLLED
        for (Pack16& unit : units) {
          unit = premultiplied(unit, type, factor_bits);
        }
        batch.template store<CacheHint::kNone>(reinterpret_cast<Pack16*>(to) + origin, units);
      });
  WPL_ROLLED
  for (Word at = 16 * (whole_units + team.thread()); at < bytes; at += 16 * team.threads()) {
    const unsigned length = up_to_sixteen(bytes - at);
    const Pack16 unit =
        load_unaligned(static_cast<const char*>(Team::reach(from + at, length)), length);
    store_unaligned(Team::reach_to_store(to + at, length), premultiplied(unit, type, factor_bits),
                    length);
  }
}

}  // namespace wpl
// NOLINTEND(modernize-avoid-c-arrays)
