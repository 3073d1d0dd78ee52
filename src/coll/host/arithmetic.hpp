// Reductions of host memory.
#pragma once

#include <warpline/warpline.h>

#include <array>
#include <cstddef>
#include <cstdint>

namespace wpl::coll {

enum class Instructions { kPortable, kAvx2, kAvx512 };

/// Returns the best set that this processor has. It has all the earlier ones too.
[[nodiscard]] Instructions best_instructions() noexcept;

/// Some elements, or partial results. They need no alignment.
template <class Byte>
struct Operand {
  Byte* data;
  bool is_partial;
};

/// The loops for one type and reduction. An output may be one of the inputs of its own width.
/// The elements of a complex type's loops are its reals.
struct Arithmetic {
  using Combine = void(std::byte* to, const std::byte* a, const std::byte* b,
                       std::size_t count) noexcept;
  using Convert = void(std::byte* to, const std::byte* from, std::size_t count, int ranks) noexcept;
  using Multiply = void(std::byte* to, const std::byte* from, std::size_t count,
                        std::uint64_t factor_bits) noexcept;

  /// Bytes are taken for WPL_TYPE_UINT8.
  [[nodiscard]] static const Arithmetic& of(wpl_type type, wpl_reduction reduction,
                                            Instructions instructions) noexcept;

  /// `to` is `a` combined with `b`. Unless it is partial, it is the final result of so many ranks.
  void reduce(Operand<std::byte> to, Operand<const std::byte> a, Operand<const std::byte> b,
              std::size_t count, int ranks) const noexcept;

  [[nodiscard]] std::size_t type_bytes() const noexcept { return components * element_bytes; }

  std::size_t components;  ///< How many elements a value of the wpl_type has: 2 if it is complex.
  std::size_t element_bytes;
  std::size_t partial_bytes;
  Combine* combine;  ///< Combines partial results.
  Convert* widen;    ///< From elements to partial results. Null if they are the same.
  Convert* finish;   ///< Converts back, and divides an average. Null if there is nothing to do.
  Multiply* premultiply;  ///< From elements to elements. Only a pre-multiplied sum has it.
};

}  // namespace wpl::coll
