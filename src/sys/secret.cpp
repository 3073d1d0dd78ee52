#include "sys/secret.hpp"

#include <unistd.h>

#include <charconv>

#include "base/error.hpp"

namespace wpl {

Secret Secret::random() {
  Secret secret;
  if (::getentropy(secret.words.data(), sizeof secret.words) != 0) {
    throw_errno("get random bytes");
  }
  return secret;
}

std::optional<Secret> Secret::from_hex(std::string_view text) {
  constexpr std::size_t kDigits = 16;
  Secret secret;
  if (text.size() != kDigits * secret.words.size()) {
    return std::nullopt;
  }
  const char* digits = text.data();
  for (std::uint64_t& word : secret.words) {
    if (std::from_chars(digits, digits + kDigits, word, 16).ptr != digits + kDigits) {
      return std::nullopt;
    }
    digits += kDigits;
  }
  return secret;
}

// FNV-1a with 128 bits, whose prime is 2^88 + 0x13b.
Secret Secret::from_phrase(std::string_view phrase) {
  using Wide = __uint128_t;
  Wide hash = Wide{0x6c62272e07bb0142} << 64 | 0x62b821756295c58d;
  for (const char letter : phrase) {
    hash = (hash ^ static_cast<unsigned char>(letter)) * (Wide{1} << 88 | 0x13b);
  }
  return {{static_cast<std::uint64_t>(hash >> 64), static_cast<std::uint64_t>(hash)}};
}

std::string Secret::hex() const { return fmt::format("{:016x}{:016x}", words[0], words[1]); }

}  // namespace wpl
