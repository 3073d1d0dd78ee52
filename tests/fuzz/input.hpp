// A fuzzer's input, read as a series of choices. Any bytes are a valid series.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>

#include "base/bytes.hpp"

namespace suite::fuzz {

[[nodiscard]] inline std::span<const std::byte> as_bytes(std::string_view text) {
  return std::as_bytes(std::span(text));
}

/// Lays plain values side by side, to make a seed.
template <class... Values>
[[nodiscard]] std::string pack(const Values&... values) {
  std::string packed;
  (packed.append(reinterpret_cast<const char*>(&values), sizeof values), ...);
  return packed;
}

/// Lays small numbers side by side, one byte each.
template <class... Numbers>
[[nodiscard]] std::string choices(Numbers... numbers) {
  return {static_cast<char>(numbers)...};
}

class Input {
 public:
  explicit Input(std::string_view bytes) : rest_(bytes) {}

  [[nodiscard]] bool empty() const { return rest_.empty(); }

  /// Shorter at the end of the input.
  [[nodiscard]] std::string_view take_bytes(std::size_t most = SIZE_MAX) {
    const std::string_view taken = rest_.substr(0, most);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  /// Filled up with zeros at the end of the input.
  template <class Value>
  [[nodiscard]] Value take() {
    std::array<char, sizeof(Value)> bytes{};
    take_bytes(bytes.size()).copy(bytes.data(), bytes.size());
    Value value;
    std::memcpy(static_cast<void*>(&value), bytes.data(), sizeof value);
    return value;
  }

  /// Takes one byte, and returns less than `count`.
  [[nodiscard]] unsigned choose(std::size_t count) { return take<std::uint8_t>() % count; }
  [[nodiscard]] bool flip() { return choose(2) != 0; }

  template <class List>
  [[nodiscard]] auto one_of(const List& list) {
    return list[choose(list.size())];
  }

 private:
  std::string_view rest_;
};

/// A change to one field of a record that the library made. Random bytes would seldom get past its
/// first check, and cannot guess its ids and addresses.
class Edit {
 public:
  enum How { kSet, kAdd, kNearPowerOfTwo, kFlipBit, kHows };

  explicit Edit(Input& input)
      : how_(input.choose(kHows)), width_(1U << input.choose(4)), place_(input.choose(256)) {
    // Most fields are near the front.
    place_ = place_ < 224 ? place_ % (place_ < 128 ? 8 : 32) : input.take<std::uint16_t>();
    value_ = how_ == kSet ? input.take<std::uint64_t>() : input.take<std::int8_t>();
  }

  /// The input that makes an edit of the 64-bit word at `offset`.
  [[nodiscard]] static std::string adding(std::size_t offset, std::int8_t amount) {
    return choices(kAdd, 3, 255) + pack(static_cast<std::uint16_t>(offset / 8), amount);
  }

  void apply(std::span<std::byte> record) const {
    if (record.size() < width_) {
      return;
    }
    std::byte* const field = &record[place_ % (record.size() / width_) * width_];
    std::uint64_t value = 0;
    std::memcpy(&value, field, width_);
    value = changed(value);
    std::memcpy(field, &value, width_);
  }

 private:
  [[nodiscard]] std::uint64_t changed(std::uint64_t old) const {
    const std::uint64_t bit = std::uint64_t{1} << value_ % (8 * width_);
    const std::array<std::uint64_t, 4> near{bit, bit - 1, bit + 1, 0 - bit};
    const std::array<std::uint64_t, kHows> results{value_, old + value_, near[value_ / 64 % 4],
                                                   old ^ bit};
    return results[how_];
  }

  unsigned how_;
  std::size_t width_;
  std::size_t place_;
  std::uint64_t value_;
};

/// Applies edits until the input ends, or `most` of them.
inline void edit(std::span<std::byte> record, Input& input, unsigned most = 8) {
  for (; most != 0 && !input.empty(); --most) {
    Edit(input).apply(record);
  }
}

}  // namespace suite::fuzz
