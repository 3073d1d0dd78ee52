// The arithmetic of reductions on single elements, which the host and the GPU share.
#pragma once

#include <cstring>
#include <type_traits>
#include <warpline/detail/abi.hpp>

namespace wpl {

struct Half {
  std::uint16_t bits;
};
struct Bfloat {
  std::uint16_t bits;
};

/// A float of 8 bits. Every code above kLargest is a NaN, but for E5M2's first, which is infinity.
template <unsigned kFraction, std::uint32_t kLargestCode>
struct Float8 {
  static constexpr unsigned kDroppedBits = 23 - kFraction;  ///< Of a float32's fraction.
  static constexpr std::uint32_t kLargest = kLargestCode;
  static constexpr std::uint32_t kNan = 0x7f;
  /// Adding this to the bits of a float32 turns an exponent of this type into its own.
  static constexpr std::uint32_t kRebias = (128 - (64 >> kFraction)) << 23;
  static constexpr std::uint32_t kLeastNormal = kRebias + (1 << 23);  ///< As a float32's bits.

  std::uint8_t bits;
};
using E4m3 = Float8<3, 0x7e>;
using E5m2 = Float8<2, 0x7b>;

__extension__ using Int128 = __int128;

/// A complex number is reduced as two reals, which the arithmetic takes for two elements.
constexpr bool is_complex(wpl_type type) {
  return type == WPL_TYPE_COMPLEX64 || type == WPL_TYPE_COMPLEX128;
}

/// Returns the first bytes of `from`.
template <class To, class From>
WPL_ON_BOTH To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

WPL_ON_BOTH float to_float(Bfloat value) {
  return same_bits<float>(std::uint32_t{value.bits} << 16);
}

/// Rounds to nearest, with ties to even.
WPL_ON_BOTH Bfloat to_bfloat(float value) {
  const auto bits = same_bits<std::uint32_t>(value);
  const bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
  return {static_cast<std::uint16_t>(
      (is_nan ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

WPL_ON_BOTH float to_float(Half value) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
#else
  const std::uint32_t sign = std::uint32_t{value.bits & 0x8000U} << 16;
  const std::uint32_t size = value.bits & 0x7fffU;
  if (size < 0x400) {
    return same_bits<float>(sign | same_bits<std::uint32_t>(static_cast<float>(size) * 0x1p-24F));
  }
  const std::uint32_t rebias = size < 0x7c00 ? 127 - 15 : 255 - 31;
  return same_bits<float>(sign | ((size << 13) + (rebias << 23)));
#endif
}

/// Rounds to nearest, with ties to even.
WPL_ON_BOTH Half to_half(float value) {
#ifdef __CUDA_ARCH__
  Half narrow;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(value));
  return narrow;
#else
  const auto bits = same_bits<std::uint32_t>(value);
  const std::uint32_t size = bits & 0x7fffffff;
  std::uint32_t half = 0x7c00;
  if (size > 0x7f800000) {
    half = 0x7e00 | (size >> 13 & 0x3ff);
  } else if (size < 0x38800000) {  // Subnormal. The addition rounds it to the last place of 0.5.
    half = same_bits<std::uint32_t>(same_bits<float>(size) + 0.5F) - 0x3f000000;
  } else if (size < 0x47800000) {
    half = (size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  }
  return {static_cast<std::uint16_t>((bits >> 16 & 0x8000) | half)};
#endif
}

/// Chooses without a branch. With `?:`, GCC does not vectorise the conversions below for AVX2.
WPL_ON_BOTH std::uint32_t select_bits(bool condition, std::uint32_t if_so, std::uint32_t if_not) {
  const std::uint32_t mask = 0U - static_cast<std::uint32_t>(condition);
  return (if_so & mask) | (if_not & ~mask);
}

template <unsigned kFraction, std::uint32_t kLargest>
WPL_ON_BOTH float to_float(Float8<kFraction, kLargest> value) {
  using Small = decltype(value);
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<Small, E5m2>) {
    return to_float(Half{static_cast<std::uint16_t>(value.bits << 8)});
  }
#endif
#if __CUDA_ARCH__ >= 900
  std::uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(std::uint16_t{value.bits}));
  return to_float(Half{static_cast<std::uint16_t>(halves)});
#else
  const std::uint32_t size = value.bits & 0x7fU;
  const auto normal = static_cast<std::int32_t>((size << Small::kDroppedBits) + Small::kRebias);
  // This takes the leading one away again. It is the lesser of the two only for a subnormal.
  const auto subnormal =
      same_bits<std::int32_t>(2 * same_bits<float>(normal) - same_bits<float>(Small::kLeastNormal));
  const auto finite = static_cast<std::uint32_t>(subnormal < normal ? subnormal : normal);
  // With the highest exponent, that value is infinity if it has no fraction, and otherwise a NaN.
  return same_bits<float>((value.bits & 0x80U) << 24 | finite | (size > kLargest ? 0x7f800000 : 0));
#endif
}

/// Rounds to nearest, with ties to even. What is too large, even infinity, gives the largest finite
/// value, as with CUDA's __NV_SATFINITE. Every NaN gives the same one.
template <class Small>
WPL_ON_BOTH Small to_float8(float value) {
  const auto bits = same_bits<std::uint32_t>(value);
  const std::uint32_t size = bits & 0x7fffffff;
#if __CUDA_ARCH__ >= 900
  std::uint16_t code;
  if constexpr (std::is_same_v<Small, E4m3>) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(code) : "f"(value));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(code) : "f"(value));
  }
  return {static_cast<std::uint8_t>(size > 0x7f800000 ? Small::kNan : code)};
#else
  constexpr std::uint32_t kMost = (Small::kLargest << Small::kDroppedBits) + Small::kRebias;
  const std::uint32_t held = select_bits(size < kMost, size, kMost);
  const std::uint32_t exponent =
      select_bits(size > Small::kLeastNormal, held, Small::kLeastNormal) & 0x7f800000;
  // The last place of `large` is that of the result, so the addition does the rounding.
  const std::uint32_t large = exponent + (Small::kDroppedBits << 23);
  const std::uint32_t steps =
      same_bits<std::uint32_t>(same_bits<float>(held) + same_bits<float>(large)) - large;
  const std::uint32_t code =
      (bits >> 24 & 0x80) | (steps + ((exponent - Small::kLeastNormal) >> Small::kDroppedBits));
  return {static_cast<std::uint8_t>(select_bits(size > 0x7f800000, Small::kNan, code))};
#endif
}

WPL_ON_BOTH constexpr bool is_average(wpl_reduction reduction) {
  return reduction == WPL_REDUCTION_AVERAGE || reduction == WPL_REDUCTION_WRAPPED_AVERAGE;
}

/// An average is a sum until it is divided, and a pre-multiplied sum is one of products.
template <class Partial>
WPL_ON_BOTH Partial combine(wpl_reduction reduction, Partial a, Partial b) {
  if (reduction == WPL_REDUCTION_MIN || reduction == WPL_REDUCTION_MAX) {
    const bool is_nan = a != a;  // NOLINT(misc-redundant-expression)
    const Partial chosen = (reduction == WPL_REDUCTION_MIN ? a < b : a > b) || is_nan ? a : b;
    if constexpr (std::is_floating_point_v<Partial>) {
      // -0 counts as less than 0, so that the result does not depend on the order of the ranks.
      using Bits = std::conditional_t<sizeof(Partial) == 4, std::uint32_t, std::uint64_t>;
      const auto x = same_bits<Bits>(a);
      const auto y = same_bits<Bits>(b);
      return a == b ? same_bits<Partial>(reduction == WPL_REDUCTION_MIN ? x | y : x & y) : chosen;
    }
    return chosen;
  }
  if constexpr (std::is_floating_point_v<Partial> || std::is_same_v<Partial, Int128>) {
    return reduction == WPL_REDUCTION_PRODUCT ? a * b : a + b;
  } else {
    using Wrapping = std::make_unsigned_t<Partial>;
    const auto x = static_cast<Wrapping>(a);
    const auto y = static_cast<Wrapping>(b);
    return static_cast<Partial>(reduction == WPL_REDUCTION_PRODUCT ? x * y : x + y);
  }
}

/// A type of element, and that of the partial results in which it is accumulated.
template <class ElementType, class PartialType = ElementType>
struct ReduceTypes {
  using Element = ElementType;
  using Partial = PartialType;

  static WPL_ON_BOTH Partial widen(Element element) {
    if constexpr (std::is_class_v<Element>) {
      return to_float(element);
    } else {
      return element;
    }
  }

  static WPL_ON_BOTH Element narrow(Partial partial) {
    if constexpr (std::is_same_v<Element, Half>) {
      return to_half(partial);
    } else if constexpr (std::is_same_v<Element, Bfloat>) {
      return to_bfloat(partial);
    } else if constexpr (std::is_class_v<Element>) {
      return to_float8<Element>(partial);
    } else {
      return static_cast<Element>(partial);
    }
  }

  /// Returns the average of the ranks' elements, given their sum.
  static WPL_ON_BOTH Element divide(Partial sum, int ranks, bool wraps) {
    if constexpr (std::is_integral_v<Element>) {
      sum = wraps ? widen(narrow(sum)) : sum;
    }
    return narrow(sum / static_cast<Partial>(ranks));
  }

  /// Returns the product, rounded once. Integers wrap around.
  static WPL_ON_BOTH Element multiply(Element a, Element b) {
    return narrow(combine(WPL_REDUCTION_PRODUCT, widen(a), widen(b)));
  }
};

/// Calls `visit` with the ReduceTypes. An average of integers gets sums too wide to overflow.
template <class Visit>
WPL_ON_BOTH constexpr auto visit_types(wpl_type type, wpl_reduction reduction, Visit visit) {
  const bool averages = is_average(reduction);
  switch (type) {
    case WPL_TYPE_INT8:
      return averages ? visit(ReduceTypes<std::int8_t, std::int32_t>())
                      : visit(ReduceTypes<std::int8_t>());
    case WPL_TYPE_INT32:
      return averages ? visit(ReduceTypes<std::int32_t, std::int64_t>())
                      : visit(ReduceTypes<std::int32_t>());
    case WPL_TYPE_UINT32:
      return averages ? visit(ReduceTypes<std::uint32_t, std::int64_t>())
                      : visit(ReduceTypes<std::uint32_t>());
    case WPL_TYPE_INT64:
      return averages ? visit(ReduceTypes<std::int64_t, Int128>())
                      : visit(ReduceTypes<std::int64_t>());
    case WPL_TYPE_UINT64:
      return averages ? visit(ReduceTypes<std::uint64_t, Int128>())
                      : visit(ReduceTypes<std::uint64_t>());
    case WPL_TYPE_FLOAT16:
      return visit(ReduceTypes<Half, float>());
    case WPL_TYPE_BFLOAT16:
      return visit(ReduceTypes<Bfloat, float>());
    case WPL_TYPE_FLOAT8_E4M3:
      return visit(ReduceTypes<E4m3, float>());
    case WPL_TYPE_FLOAT8_E5M2:
      return visit(ReduceTypes<E5m2, float>());
    case WPL_TYPE_FLOAT32:
    case WPL_TYPE_COMPLEX64:
      return visit(ReduceTypes<float>());
    case WPL_TYPE_FLOAT64:
    case WPL_TYPE_COMPLEX128:
      return visit(ReduceTypes<double>());
    default:
      return averages ? visit(ReduceTypes<std::uint8_t, std::int32_t>())
                      : visit(ReduceTypes<std::uint8_t>());
  }
}

}  // namespace wpl
