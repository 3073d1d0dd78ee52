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

std::string Secret::hex() const { return fmt::format("{:016x}{:016x}", words[0], words[1]); }

Secret process_identity() {
  static const Secret kInherited = Secret::random();
  Secret identity = kInherited;
  identity.words[0] += static_cast<std::uint64_t>(::getpid());
  return identity;
}

}  // namespace wpl
