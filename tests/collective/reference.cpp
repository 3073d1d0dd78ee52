#include "collective/reference.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <functional>

namespace suite {
namespace {

/// Elements repeat after so many. No length that the library cuts at is a multiple of it.
constexpr std::uint64_t kPeriod = 251;

bool is_integer(wpl_type type) { return type <= WPL_TYPE_UINT64; }
bool is_signed(wpl_type type) {
  return type == WPL_TYPE_INT8 || type == WPL_TYPE_INT32 || type == WPL_TYPE_INT64;
}

/// A floating-point format of 16 bits.
struct Format {
  int fraction_bits;

  [[nodiscard]] int bias() const { return (1 << (14 - fraction_bits)) - 1; }
  [[nodiscard]] int infinity() const { return (2 * bias() + 1) << fraction_bits; }

  [[nodiscard]] std::uint16_t bits_of(Number value) const {
    const int sign = std::signbit(value) ? 0x8000 : 0;
    if (!std::isfinite(value)) {
      return sign | infinity() | (std::isnan(value) ? 1 << (fraction_bits - 1) : 0);
    }
    const int exponent = std::max(value == 0 ? -bias() : std::ilogb(value), 1 - bias());
    const auto steps =
        static_cast<int>(std::nearbyint(std::ldexp(std::fabs(value), fraction_bits - exponent)));
    return sign | std::min(((exponent + bias() - 1) << fraction_bits) + steps, infinity());
  }

  [[nodiscard]] Number value_of(std::uint16_t bits) const {
    const int size = bits & 0x7fff;
    const int exponent = std::max(size >> fraction_bits, 1);
    const Number value = size >= infinity()
                             ? (size == infinity() ? INFINITY : NAN)
                             : std::ldexp(Number(size - ((exponent - 1) << fraction_bits)),
                                          exponent - bias() - fraction_bits);
    return bits >= 0x8000 ? -value : value;
  }
};

Format format_of(wpl_type type) { return {type == WPL_TYPE_FLOAT16 ? 10 : 7}; }

bool is_float8(wpl_type type) {
  return type == WPL_TYPE_FLOAT8_E4M3 || type == WPL_TYPE_FLOAT8_E5M2;
}

/// The finite values of a float of 8 bits that have no sign, by their codes. These are the formats
/// of the OCP's specification.
const std::vector<Number>& float8_values(wpl_type type) {
  const auto list = [](int steps, int bias, Number largest) {
    std::vector<Number> values{0};
    for (int code = 1; values.back() != largest; ++code) {
      const Number fraction = Number(code % steps) / steps;
      values.push_back(code < steps ? std::ldexp(fraction, 1 - bias)
                                    : std::ldexp(1 + fraction, code / steps - bias));
    }
    return values;
  };
  static const std::vector<Number> e4m3 = list(8, 7, 448);
  static const std::vector<Number> e5m2 = list(4, 15, 57'344);
  return type == WPL_TYPE_FLOAT8_E4M3 ? e4m3 : e5m2;
}

std::uint8_t float8_bits_of(wpl_type type, Number value) {
  if (std::isnan(value)) {
    return 0x7f;
  }
  const std::vector<Number>& values = float8_values(type);
  const Number size = std::min(std::fabs(value), values.back());
  auto code = std::lower_bound(values.begin(), values.end(), size) - values.begin();
  if (code != 0) {
    const Number tie = (values[code - 1] + values[code]) / 2;
    code -= size < tie || (size == tie && code % 2 != 0) ? 1 : 0;
  }
  return static_cast<std::uint8_t>(code + (std::signbit(value) ? 0x80 : 0));
}

Number float8_value_of(wpl_type type, std::uint8_t bits) {
  const std::vector<Number>& values = float8_values(type);
  const std::size_t code = bits & 0x7f;
  const Number special = type == WPL_TYPE_FLOAT8_E5M2 && code == 0x7c ? INFINITY : NAN;
  const Number size = code < values.size() ? values[code] : special;
  return bits >= 0x80 ? -size : size;
}

Number rounded(wpl_type type, Number value) {
  std::array<std::byte, 8> bytes{};
  encode(type, value, bytes.data());
  return decode(type, bytes.data());
}

std::uint64_t wrapped(Number value) {
  return value < 0 ? 0 - static_cast<std::uint64_t>(-value) : static_cast<std::uint64_t>(value);
}

template <class Value>
Value read_as(const void* from, std::size_t bytes = sizeof(Value)) {
  Value value{};
  std::memcpy(&value, from, bytes);
  return value;
}

std::vector<std::byte> repeated(wpl_type type, std::uint64_t first, std::uint64_t count,
                                const std::function<Number(std::uint64_t)>& value_at) {
  const std::size_t width = width_of(type);
  std::vector<std::byte> bytes(count * width);
  const std::uint64_t period = std::min(count, kPeriod);
  for (std::uint64_t i = 0; i < period; ++i) {
    encode(type, value_at(first + i), &bytes[i * width]);
  }
  for (std::size_t done = period * width; done < bytes.size(); done *= 2) {
    std::memcpy(&bytes[done], bytes.data(), std::min(done, bytes.size() - done));
  }
  return bytes;
}

}  // namespace

std::size_t width_of(wpl_type type) {
  return std::array<std::size_t, 15>{1, 1, 1, 4, 4, 8, 8, 2, 2, 4, 8, 1, 1, 8, 16}.at(type);
}

wpl_type real_type_of(wpl_type type) {
  if (type == WPL_TYPE_COMPLEX64 || type == WPL_TYPE_COMPLEX128) {
    return type == WPL_TYPE_COMPLEX64 ? WPL_TYPE_FLOAT32 : WPL_TYPE_FLOAT64;
  }
  return type;
}

std::vector<std::pair<wpl_type, wpl_reduction>> every_reduction() {
  std::vector<std::pair<wpl_type, wpl_reduction>> all;
  for (wpl_type type = WPL_TYPE_INT8; type <= WPL_TYPE_COMPLEX128; ++type) {
    for (wpl_reduction reduction = 0; reduction <= WPL_REDUCTION_PREMULTIPLIED_SUM; ++reduction) {
      if (real_type_of(type) == type || reduction == WPL_REDUCTION_SUM ||
          reduction >= WPL_REDUCTION_AVERAGE) {
        all.emplace_back(type, reduction);
      }
    }
    if (is_integer(type)) {
      all.emplace_back(type, WPL_REDUCTION_WRAPPED_AVERAGE);
    }
  }
  return all;
}

void encode(wpl_type type, Number value, std::byte* to) {
  const auto write = [&](auto as) { std::memcpy(to, &as, width_of(type)); };
  if (is_integer(type)) {
    write(wrapped(value));
  } else if (type == WPL_TYPE_FLOAT32 || type == WPL_TYPE_FLOAT64) {
    type == WPL_TYPE_FLOAT32 ? write(static_cast<float>(value)) : write(static_cast<double>(value));
  } else if (is_float8(type)) {
    write(float8_bits_of(type, value));
  } else {
    write(format_of(type).bits_of(value));
  }
}

Number decode(wpl_type type, const std::byte* from) {
  if (is_integer(type)) {
    const auto plain = static_cast<Number>(read_as<std::uint64_t>(from, width_of(type)));
    const Number range = std::ldexp(Number{1}, static_cast<int>(8 * width_of(type)));
    return is_signed(type) && plain >= range / 2 ? plain - range : plain;
  }
  if (type == WPL_TYPE_FLOAT32 || type == WPL_TYPE_FLOAT64) {
    return type == WPL_TYPE_FLOAT32 ? read_as<float>(from) : read_as<double>(from);
  }
  if (is_float8(type)) {
    return float8_value_of(type, read_as<std::uint8_t>(from));
  }
  return format_of(type).value_of(read_as<std::uint16_t>(from));
}

Number contribution(wpl_type type, wpl_reduction reduction, int rank, std::uint64_t index) {
  std::uint64_t bits = (index % kPeriod * 1000 + rank + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 29) * 0xbf58476d1ce4e5b9;
  bits ^= bits >> 32;
  if (is_integer(type)) {
    return decode(type, reinterpret_cast<const std::byte*>(&bits));
  }
  if (reduction == WPL_REDUCTION_PRODUCT) {
    return std::array<Number, 6>{1, -1, 2, 0.5, 1.5, -3}.at(bits % 6);
  }
  return rounded(
      type, std::ldexp(static_cast<Number>(bits % 255) - 127, static_cast<int>(bits >> 8 & 3) - 2));
}

Number factor_of(wpl_type type, int rank) {
  return is_integer(type) ? contribution(type, WPL_REDUCTION_SUM, rank, 7)
                          : std::array<Number, 5>{1.5, -0.75, 0.4375, 3, -1.25}.at(rank % 5);
}

Number product_of(wpl_type type, Number a, Number b) {
  return rounded(type, reduction_of(type, WPL_REDUCTION_PRODUCT, std::array{a, b}));
}

Number reduction_of(wpl_type type, wpl_reduction reduction, std::span<const Number> values) {
  if (reduction == WPL_REDUCTION_MIN || reduction == WPL_REDUCTION_MAX) {
    const auto key = [](Number value) { return std::pair(value, !std::signbit(value)); };
    return reduction == WPL_REDUCTION_MIN ? std::ranges::min(values, {}, key)
                                          : std::ranges::max(values, {}, key);
  }
  const bool multiplies = reduction == WPL_REDUCTION_PRODUCT;
  Number plain = multiplies ? 1 : -0.0;
  std::uint64_t wrapping = multiplies ? 1 : 0;
  __extension__ __int128 whole = 0;
  for (const Number value : values) {
    plain = multiplies ? plain * value : plain + value;
    if (is_integer(type)) {
      wrapping = multiplies ? wrapping * wrapped(value) : wrapping + wrapped(value);
      whole += static_cast<decltype(whole)>(value);
    }
  }
  if (reduction == WPL_REDUCTION_WRAPPED_AVERAGE) {
    const std::size_t unused_bits = 64 - 8 * width_of(type);
    const std::uint64_t top = wrapping << unused_bits;
    const bool is_signed =
        type == WPL_TYPE_INT8 || type == WPL_TYPE_INT32 || type == WPL_TYPE_INT64;
    whole = top >> unused_bits;
    whole = is_signed ? static_cast<std::int64_t>(top) >> unused_bits : whole;
  } else if (reduction != WPL_REDUCTION_AVERAGE) {
    return is_integer(type) ? wrapping : plain;
  }
  if (is_integer(type)) {
    whole /= std::ssize(values);
    return static_cast<Number>(whole);
  }
  return type == WPL_TYPE_FLOAT64 ? static_cast<double>(plain) / static_cast<double>(values.size())
                                  : static_cast<float>(plain) / static_cast<float>(values.size());
}

std::vector<std::byte> contributions(wpl_type type, wpl_reduction reduction, int rank,
                                     std::uint64_t first, std::uint64_t count) {
  const wpl_type real = real_type_of(type);
  const std::uint64_t reals = width_of(type) / width_of(real);
  return repeated(real, first * reals, count * reals,
                  [&](std::uint64_t index) { return contribution(real, reduction, rank, index); });
}

std::vector<std::byte> reduced(wpl_type type, wpl_reduction reduction, int ranks,
                               std::uint64_t first, std::uint64_t count) {
  std::vector<Number> values(ranks);
  const wpl_type real = real_type_of(type);
  const std::uint64_t reals = width_of(type) / width_of(real);
  return repeated(real, first * reals, count * reals, [&](std::uint64_t index) {
    for (int rank = 0; rank < ranks; ++rank) {
      values[rank] = contribution(real, reduction, rank, index);
      if (reduction == WPL_REDUCTION_PREMULTIPLIED_SUM) {
        values[rank] = product_of(real, values[rank], factor_of(real, rank));
      }
    }
    return reduction_of(real, reduction, values);
  });
}

}  // namespace suite
