#include "bench/work/pattern.hpp"

#include <array>
#include <cstring>
#include <stdexcept>
#include <string>

namespace warpline::bench {
namespace {

constexpr std::size_t kWord = sizeof(std::uint64_t);

/// Spreads a change of one bit over every byte. The factor is 2^64 over the golden ratio.
std::uint64_t scramble(std::uint64_t value) {
  value *= 0x9e3779b97f4a7c15;
  return value ^ (value >> 32);
}

std::uint64_t word_at(std::size_t position, std::uint64_t number) {
  return scramble(scramble(number + 1) + position / kWord);
}

/// Checks up to one word, a byte at a time.
void check_bytes(std::span<const std::byte> bytes, std::size_t position, std::uint64_t number) {
  const std::uint64_t word = word_at(position, number);
  std::array<std::byte, kWord> expected{};
  std::memcpy(expected.data(), &word, kWord);
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    if (bytes[i] != expected[i]) {
      throw std::runtime_error("validation failed: byte " + std::to_string(position + i) +
                               " of message " + std::to_string(number) + " is " +
                               std::to_string(std::to_integer<int>(bytes[i])) + ", not " +
                               std::to_string(std::to_integer<int>(expected[i])));
    }
  }
}

}  // namespace

void write_pattern(std::span<std::byte> part, std::size_t offset, std::uint64_t number) {
  const std::size_t whole = part.size() / kWord * kWord;
  for (std::size_t at = 0; at < whole; at += kWord) {
    const std::uint64_t word = word_at(offset + at, number);
    std::memcpy(part.data() + at, &word, kWord);
  }
  const std::uint64_t last = word_at(offset + whole, number);
  std::memcpy(part.data() + whole, &last, part.size() - whole);
}

void check_pattern(std::span<const std::byte> part, std::size_t offset, std::uint64_t number) {
  const std::size_t whole = part.size() / kWord * kWord;
  for (std::size_t at = 0; at < whole; at += kWord) {
    std::uint64_t word = 0;
    std::memcpy(&word, part.data() + at, kWord);
    if (word != word_at(offset + at, number)) {
      check_bytes(part.subspan(at, kWord), offset + at, number);
    }
  }
  check_bytes(part.subspan(whole), offset + whole, number);
}

}  // namespace warpline::bench
