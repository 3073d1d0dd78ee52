// An arena is the memory that a rank's messages use, with the ways to write and read it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "bench/work/pattern.hpp"

namespace warpline::bench {

/// Ordinary private memory, with every page present before the timing starts.
class HostArena {
 public:
  explicit HostArena(std::size_t bytes);
  HostArena(const HostArena&) = delete;
  HostArena& operator=(const HostArena&) = delete;
  ~HostArena();

  [[nodiscard]] std::byte* data() const { return memory_.data(); }

  /// Touching: stores the number in every word, as fast as an application could.
  static void produce(std::span<std::byte> message, std::uint64_t number) {
    const std::size_t whole = message.size() / sizeof number * sizeof number;
    for (std::size_t at = 0; at < whole; at += sizeof number) {
      std::memcpy(message.data() + at, &number, sizeof number);
    }
    for (std::byte& byte : message.subspan(whole)) {
      byte = static_cast<std::byte>(number);
    }
  }

  /// Touching: loads every word, and throws unless it holds what produce() stored.
  static void consume(std::span<const std::byte> message, std::uint64_t number) {
    const std::size_t whole = message.size() / sizeof number * sizeof number;
    std::uint64_t wrong_bits = 0;
    for (std::size_t at = 0; at < whole; at += sizeof number) {
      std::uint64_t word = 0;
      std::memcpy(&word, message.data() + at, sizeof word);
      wrong_bits |= word ^ number;
    }
    for (const std::byte byte : message.subspan(whole)) {
      wrong_bits |= std::to_integer<std::uint64_t>(byte ^ static_cast<std::byte>(number));
    }
    if (wrong_bits != 0) [[unlikely]] {
      report_corruption(message.size(), number);
    }
  }

  static void write(std::span<std::byte> message, std::uint64_t number) {
    write_pattern(message, 0, number);
  }

  static void check(std::span<const std::byte> message, std::uint64_t number) {
    check_pattern(message, 0, number);
  }

 private:
  [[noreturn]] static void report_corruption(std::size_t bytes, std::uint64_t number);

  std::span<std::byte> memory_;
};

}  // namespace warpline::bench
