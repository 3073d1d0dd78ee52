// The text is "wplr1-" and then these bytes in base 64: the password, the port, how many addresses
// follow, and each address after its length, which is 4 or 16.
#include "bootstrap/relayed_id.hpp"

#include <algorithm>

#include "base/bytes.hpp"
#include "base/error.hpp"

namespace wpl {
namespace {

using Octets = std::vector<std::byte>;

constexpr std::string_view kRelayedPrefix = "wplr1-";
constexpr std::string_view kDigits =
    "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+_";
constexpr unsigned kDigitBits = 6;
constexpr std::size_t kMostOctets =
    (WPL_RELAYED_ID_BYTES - 1 - kRelayedPrefix.size()) * kDigitBits / 8;
constexpr std::uint8_t kIpv4Bytes = 4;
constexpr std::uint8_t kIpv6Bytes = 16;

// The text is never repeated in an error, because it holds the password.
Error damaged_id() {
  return {WPL_ERR_INVALID, "the comm id is not the whole text that wpl_comm_id_create made"};
}

std::string to_base_64(const Octets& octets) {
  std::string text;
  unsigned pending = 0;
  unsigned bits = 0;
  for (const std::byte octet : octets) {
    pending |= std::to_integer<unsigned>(octet) << bits;
    for (bits += 8; bits >= kDigitBits; bits -= kDigitBits) {
      text += kDigits[pending % kDigits.size()];
      pending >>= kDigitBits;
    }
  }
  return bits != 0 ? text + kDigits[pending] : text;
}

Octets from_base_64(std::string_view text) {
  Octets octets;
  std::size_t pending = 0;
  unsigned bits = 0;
  for (const char digit : text) {
    const std::size_t value = kDigits.find(digit);
    if (value == std::string_view::npos) {
      throw damaged_id();
    }
    pending |= value << bits;
    for (bits += kDigitBits; bits >= 8; bits -= 8) {
      octets.push_back(static_cast<std::byte>(pending));
      pending >>= 8;
    }
  }
  return octets;
}

void append_octets(Octets& octets, std::span<const std::byte> more) {
  octets.insert(octets.end(), more.begin(), more.end());
}

void take_octets(std::span<const std::byte>& rest, std::span<std::byte> to) {
  if (rest.size() < to.size()) {
    throw damaged_id();
  }
  std::copy_n(rest.begin(), to.size(), to.begin());
  rest = rest.subspan(to.size());
}

}  // namespace

bool is_relayed_id(std::string_view text) noexcept { return text.starts_with(kRelayedPrefix); }

std::string relayed_id_text(const CommId& relay) {
  Octets octets;
  append_octets(octets, bytes_of(relay.password));
  append_octets(octets, bytes_of(relay.endpoints.front().port));
  const std::size_t count_at = octets.size();
  octets.emplace_back();
  std::uint8_t count = 0;
  for (const Endpoint& endpoint : relay.endpoints) {
    const std::uint8_t length = endpoint.is_ipv4() ? kIpv4Bytes : kIpv6Bytes;
    if (octets.size() + sizeof length + length <= kMostOctets) {
      append_octets(octets, bytes_of(length));
      append_octets(octets, bytes_of(endpoint.address).last(length));
      ++count;
    }
  }
  octets[count_at] = std::byte{count};
  return std::string(kRelayedPrefix) + to_base_64(octets);
}

CommId parse_relayed_id(std::string_view text) {
  const Octets octets = from_base_64(text.substr(kRelayedPrefix.size()));
  std::span<const std::byte> rest = octets;
  CommId relay;
  std::uint16_t port = 0;
  std::uint8_t count = 0;
  take_octets(rest, writable_bytes_of(relay.password));
  take_octets(rest, writable_bytes_of(port));
  take_octets(rest, writable_bytes_of(count));
  if (count == 0 || count > kMostEndpoints) {
    throw damaged_id();
  }
  relay.endpoints.assign(count, Endpoint::loopback(port));  // This has the prefix of IPv4.
  for (Endpoint& endpoint : relay.endpoints) {
    std::uint8_t length = 0;
    take_octets(rest, writable_bytes_of(length));
    if (length != kIpv4Bytes && length != kIpv6Bytes) {
      throw damaged_id();
    }
    take_octets(rest, writable_bytes_of(endpoint.address).last(length));
  }
  if (!rest.empty()) {
    throw damaged_id();
  }
  return relay;
}

}  // namespace wpl
