#include "bench/quantities.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <utility>

namespace warpline::bench {
namespace {

/// Whole numbers up to 2^53 are exact in a double.
constexpr double kLargestWhole = 0x1p53;

struct Quantity {
  double number = 0;
  std::string unit;
};

std::optional<Quantity> split_unit(std::string_view text) {
  const std::string word = folded(text);
  const char* const end = word.data() + word.size();
  double number = 0;
  const auto [unit, error] = std::from_chars(word.data(), end, number);
  if (error != std::errc() || !std::isfinite(number) || std::signbit(number)) {
    return std::nullopt;
  }
  return Quantity{number, folded({unit, end})};
}

std::optional<std::size_t> whole(double number) {
  if (number > kLargestWhole || number != std::floor(number)) {
    return std::nullopt;
  }
  return static_cast<std::size_t>(number);
}

}  // namespace

std::string folded(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpaces), text.size()));
  std::string word(text.substr(0, text.find_last_not_of(kSpaces) + 1));
  for (char& letter : word) {
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  return word;
}

std::optional<std::size_t> parse_bytes(std::string_view text) {
  const std::optional<Quantity> quantity = split_unit(text);
  if (!quantity) {
    return std::nullopt;
  }
  const std::string& unit = quantity->unit;
  if (unit.empty() || unit == "b" || unit == "byte" || unit == "bytes") {
    return whole(quantity->number);
  }
  double scale = 1;
  for (const std::string prefix : {"k", "m", "g", "t"}) {
    scale *= 1024;
    if (unit == prefix || unit == prefix + "b" || unit == prefix + "i" || unit == prefix + "ib") {
      return whole(quantity->number * scale);
    }
  }
  return std::nullopt;
}

std::optional<double> parse_seconds(std::string_view text) {
  constexpr std::array<std::pair<std::string_view, double>, 6> kUnits{
      {{"", 1}, {"us", 1e-6}, {"ms", 1e-3}, {"s", 1}, {"sec", 1}, {"min", 60}}};
  const std::optional<Quantity> quantity = split_unit(text);
  for (const auto& [unit, scale] : kUnits) {
    if (quantity && quantity->unit == unit) {
      return quantity->number * scale;
    }
  }
  return std::nullopt;
}

std::optional<std::size_t> parse_count(std::string_view text) {
  const std::optional<Quantity> quantity = split_unit(text);
  return quantity && quantity->unit.empty() ? whole(quantity->number) : std::nullopt;
}

std::string format_bytes(std::size_t bytes) {
  std::string_view unit = "B";
  for (const std::string_view larger : {"KiB", "MiB", "GiB", "TiB"}) {
    if (bytes == 0 || bytes % 1024 != 0) {
      break;
    }
    bytes /= 1024;
    unit = larger;
  }
  return fmt::format("{} {}", bytes, unit);
}

}  // namespace warpline::bench
