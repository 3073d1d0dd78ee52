// A message's buffer, between guard bytes, with contents that depend on position and number.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "harness/memory.hpp"
#include "harness/where.hpp"

namespace suite {

/// Writes the bytes of message `number` that start at `position`.
void write_pattern(std::span<std::byte> to, std::uint64_t number, std::uint64_t position = 0);

/// The index of the first byte that write_pattern would not have written, or bytes.size().
[[nodiscard]] std::size_t match_pattern(std::span<const std::byte> bytes, std::uint64_t number,
                                        std::uint64_t position = 0);

/// A contiguous range, so the C++ interface takes it as a buffer. It starts out blank.
class Payload {
 public:
  /// `misalignment` is the data's distance from a 256-byte boundary.
  explicit Payload(std::size_t bytes, Kind kind = Kind::kHost, std::size_t misalignment = 0);
  Payload(Payload&& other) noexcept;
  Payload& operator=(Payload&&) = delete;
  ~Payload();

  /// One that holds message `number`.
  static Payload of(std::uint64_t number, std::size_t bytes, Kind kind = Kind::kHost);

  [[nodiscard]] std::byte* data() const { return allocation_.data() + lead_bytes_; }
  [[nodiscard]] std::size_t size() const { return bytes_; }
  [[nodiscard]] std::byte* begin() const { return data(); }
  [[nodiscard]] std::byte* end() const { return data() + bytes_; }
  /// The data and its guards.
  [[nodiscard]] std::span<std::byte> allocation() const { return allocation_; }

  void fill(std::uint64_t number, std::uint64_t position = 0);
  void blank();

  // Each of these fails the test if the contents differ, or if a guard byte has changed.

  void expect(std::uint64_t number, Where where = {}) const;
  void expect_blank(Where where = {}) const;
  /// It holds `bytes` of message `number`, from `position` on, and is blank after them.
  void expect_part(std::uint64_t number, std::size_t bytes, std::uint64_t position = 0,
                   Where where = {}) const;

 private:
  Memory& memory_;
  std::size_t lead_bytes_;
  std::size_t bytes_;
  std::span<std::byte> allocation_;
};

}  // namespace suite
