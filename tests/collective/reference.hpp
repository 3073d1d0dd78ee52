// What collectives should give, worked out plainly and with none of the library's arithmetic.
#pragma once

#include <warpline/warpline.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

namespace suite {

/// It holds every value of every type exactly.
using Number = long double;

[[nodiscard]] std::size_t width_of(wpl_type type);

/// Returns the type of a complex number's two reals, or any other type itself. The functions that
/// take or give a Number need such a type.
[[nodiscard]] wpl_type real_type_of(wpl_type type);

/// Every type with each reduction that it has.
[[nodiscard]] std::vector<std::pair<wpl_type, wpl_reduction>> every_reduction();

/// Integers wrap around, and others are rounded to nearest. Floats of 8 bits saturate.
void encode(wpl_type type, Number value, std::byte* to);
[[nodiscard]] Number decode(wpl_type type, const std::byte* from);

/// What a rank gives for an element. Any order of reducing these has the same result, though that
/// may overflow or be rounded.
[[nodiscard]] Number contribution(wpl_type type, wpl_reduction reduction, int rank,
                                  std::uint64_t index);

/// What a rank gives as the factor of a pre-multiplied sum.
[[nodiscard]] Number factor_of(wpl_type type, int rank);

/// Returns the product as the type holds it.
[[nodiscard]] Number product_of(wpl_type type, Number a, Number b);

[[nodiscard]] Number reduction_of(wpl_type type, wpl_reduction reduction,
                                  std::span<const Number> values);

/// The bytes of `count` elements from `first` on: a rank's, or the reduction of so many ranks'.
[[nodiscard]] std::vector<std::byte> contributions(wpl_type type, wpl_reduction reduction, int rank,
                                                   std::uint64_t first, std::uint64_t count);
[[nodiscard]] std::vector<std::byte> reduced(wpl_type type, wpl_reduction reduction, int ranks,
                                             std::uint64_t first, std::uint64_t count);

}  // namespace suite
