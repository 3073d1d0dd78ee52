#include "sys/network.hpp"

#include <arpa/inet.h>
#include <fmt/ranges.h>
#include <fnmatch.h>
#include <ifaddrs.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <memory>

#include "base/error.hpp"
#include "base/parse.hpp"

namespace wpl {
namespace {

constexpr std::array<std::uint8_t, 12> kIpv4Prefix{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};

std::optional<Endpoint> to_endpoint(const sockaddr* address) {
  Endpoint endpoint;
  if (address != nullptr && address->sa_family == AF_INET) {
    sockaddr_in ipv4{};
    std::memcpy(&ipv4, address, sizeof ipv4);
    std::copy(kIpv4Prefix.begin(), kIpv4Prefix.end(), endpoint.address.begin());
    std::memcpy(&endpoint.address[kIpv4Prefix.size()], &ipv4.sin_addr, sizeof ipv4.sin_addr);
    endpoint.port = ntohs(ipv4.sin_port);
    return endpoint;
  }
  if (address != nullptr && address->sa_family == AF_INET6) {
    sockaddr_in6 ipv6{};
    std::memcpy(&ipv6, address, sizeof ipv6);
    std::memcpy(endpoint.address.data(), &ipv6.sin6_addr, sizeof ipv6.sin6_addr);
    endpoint.port = ntohs(ipv6.sin6_port);
    return endpoint;
  }
  return std::nullopt;
}

struct SocketAddress {
  explicit SocketAddress(const Endpoint& endpoint) {
    if (endpoint.is_ipv4()) {
      sockaddr_in ipv4{AF_INET, htons(endpoint.port), {}, {}};
      std::memcpy(&ipv4.sin_addr, &endpoint.address[kIpv4Prefix.size()], sizeof ipv4.sin_addr);
      std::memcpy(&storage, &ipv4, bytes = sizeof ipv4);
    } else {
      sockaddr_in6 ipv6{AF_INET6, htons(endpoint.port), 0, {}, 0};
      std::memcpy(&ipv6.sin6_addr, endpoint.address.data(), sizeof ipv6.sin6_addr);
      std::memcpy(&storage, &ipv6, bytes = sizeof ipv6);
    }
  }
  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
  [[nodiscard]] Fd try_open() const {
    Fd socket(::socket(storage.ss_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    if (!socket && errno != EAFNOSUPPORT) {
      throw_errno("create a TCP socket");
    }
    return socket;
  }

  sockaddr_storage storage{};
  socklen_t bytes = 0;
};

void set_option(const Fd& socket, int level, int name, int value) noexcept {
  ::setsockopt(socket.get(), level, name, &value, sizeof value);
}

bool shares_subnet(const Endpoint& ours, const Endpoint& theirs) {
  for (unsigned bit = 0; bit < ours.prefix_bits; ++bit) {
    if (((ours.address.at(bit / 8) ^ theirs.address.at(bit / 8)) & 0x80U >> bit % 8) != 0) {
      return false;
    }
  }
  return true;
}

/// A link-local IPv6 address means nothing without an interface of the machine that dials it.
std::optional<Endpoint> usable_endpoint(const ifaddrs& interface) {
  std::optional<Endpoint> endpoint = to_endpoint(interface.ifa_addr);
  if (!endpoint || (interface.ifa_flags & IFF_UP) == 0 ||
      (endpoint->address[0] == 0xfe && (endpoint->address[1] & 0xc0) == 0x80)) {
    return std::nullopt;
  }
  if (const std::optional<Endpoint> mask = to_endpoint(interface.ifa_netmask)) {
    int bits = endpoint->is_ipv4() ? 80 : 0;  // The mapping's prefix has 16 ones of its 96 bits.
    for (const std::uint8_t byte : mask->address) {
      bits += std::popcount(byte);
    }
    endpoint->prefix_bits = static_cast<std::uint16_t>(bits);
  }
  return endpoint;
}

std::vector<Endpoint> look_up(std::string_view text, int flags) {
  text = trim(text);
  const std::size_t colon = text.rfind(':');
  if (colon == std::string_view::npos || colon == 0 || text.ends_with(']')) {
    throw Error(WPL_ERR_INVALID, "expected host:port or [address]:port, not \"{}\"", text);
  }
  std::string host(trim(text.substr(0, colon)));
  if (host.starts_with('[') && host.ends_with(']')) {
    host = host.substr(1, host.size() - 2);
  }
  std::uint16_t port = 0;
  try {
    port = static_cast<std::uint16_t>(parse_count(text.substr(colon + 1), 1, UINT16_MAX));
  } catch (const Error& error) {
    throw Error(WPL_ERR_INVALID, "for the port in \"{}\", {}", text, error.what());
  }
  addrinfo hints{};
  hints.ai_flags = flags;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (const int failure = ::getaddrinfo(host.c_str(), nullptr, &hints, &found); failure != 0) {
    throw Error(WPL_ERR_INVALID, "cannot find the host \"{}\": {}", host, ::gai_strerror(failure));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, ::freeaddrinfo);
  std::vector<Endpoint> endpoints;
  for (; found != nullptr; found = found->ai_next) {
    if (std::optional<Endpoint> endpoint = to_endpoint(found->ai_addr)) {
      endpoint->port = port;
      endpoints.push_back(*endpoint);
    }
  }
  return endpoints;
}

}  // namespace

Endpoint Endpoint::loopback(std::uint16_t port) {
  return {{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 127, 0, 0, 1}, port, 0};
}

std::optional<Endpoint> Endpoint::from_text(std::string_view text) {
  try {
    return look_up(text, AI_NUMERICHOST).at(0);
  } catch (const Error&) {
    return std::nullopt;
  }
}

bool Endpoint::is_ipv4() const noexcept {
  return std::equal(kIpv4Prefix.begin(), kIpv4Prefix.end(), address.begin());
}

bool Endpoint::is_loopback() const noexcept {
  return is_ipv4() ? address[kIpv4Prefix.size()] == 127
                   : std::memcmp(address.data(), &in6addr_loopback, address.size()) == 0;
}

std::string Endpoint::text() const {
  std::array<char, INET6_ADDRSTRLEN> name{};
  if (is_ipv4()) {
    ::inet_ntop(AF_INET, &address[kIpv4Prefix.size()], name.data(), name.size());
    return fmt::format("{}:{}", name.data(), port);
  }
  ::inet_ntop(AF_INET6, address.data(), name.data(), name.size());
  return fmt::format("[{}]:{}", name.data(), port);
}

std::vector<Endpoint> own_endpoints(std::span<const std::string> interfaces, std::uint16_t port) {
  ifaddrs* all = nullptr;
  if (::getifaddrs(&all) != 0) {
    throw_errno("list the network interfaces");
  }
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(all, ::freeifaddrs);
  const std::array<std::string, 1> every{"*"};
  std::vector<Endpoint> endpoints;
  for (const std::string& pattern : interfaces.empty() ? every : interfaces) {
    for (const ifaddrs* each = all; each != nullptr; each = each->ifa_next) {
      std::optional<Endpoint> endpoint = usable_endpoint(*each);
      if (endpoint && ::fnmatch(pattern.c_str(), each->ifa_name, 0) == 0 &&
          (!interfaces.empty() || !endpoint->is_loopback())) {
        endpoint->port = port;
        endpoints.push_back(*endpoint);
      }
    }
  }
  if (endpoints.empty() && !interfaces.empty()) {
    throw Error(WPL_ERR_INVALID,
                "WARPLINE_INTERFACE names {}, but no such interface is up with an address",
                fmt::join(interfaces, ", "));
  }
  return endpoints;
}

std::vector<Endpoint> order_for_dialling(std::span<const Endpoint> theirs,
                                         std::span<const Endpoint> ours) {
  std::vector<Endpoint> ordered;
  std::copy_if(theirs.begin(), theirs.end(), std::back_inserter(ordered), [&](const Endpoint& to) {
    return !to.is_loopback() && std::none_of(ours.begin(), ours.end(), [&](const Endpoint& own) {
      return own.address == to.address;
    });
  });
  std::stable_partition(ordered.begin(), ordered.end(), [&](const Endpoint& to) {
    return std::any_of(ours.begin(), ours.end(),
                       [&](const Endpoint& own) { return shares_subnet(own, to); });
  });
  return ordered;
}

std::vector<Endpoint> resolve(std::string_view host_and_port) { return look_up(host_and_port, 0); }

Fd listen_tcp(std::uint16_t port, const Endpoint* only_on) {
  Endpoint where = only_on != nullptr ? *only_on : Endpoint{};
  where.port = port;
  Fd socket = SocketAddress(where).try_open();
  if (!socket) {  // A kernel without IPv6.
    std::copy(kIpv4Prefix.begin(), kIpv4Prefix.end(), where.address.begin());
    socket = SocketAddress(where).try_open();
  }
  set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  const SocketAddress address(where);
  if (::bind(socket.get(), address.get(), address.bytes) != 0 ||
      ::listen(socket.get(), SOMAXCONN) != 0) {
    throw_errno(fmt::format("listen on {}", where.text()));
  }
  return socket;
}

std::uint16_t port_of(const Fd& listener) {
  sockaddr_storage address{};
  socklen_t bytes = sizeof address;
  if (::getsockname(listener.get(), reinterpret_cast<sockaddr*>(&address), &bytes) != 0) {
    throw_errno("find a listener's port");
  }
  return to_endpoint(reinterpret_cast<sockaddr*>(&address)).value().port;
}

Fd start_connecting(const Endpoint& to) {
  const SocketAddress address(to);
  Fd socket = address.try_open();
  if (socket && ::connect(socket.get(), address.get(), address.bytes) != 0 &&
      errno != EINPROGRESS) {
    const int failure = errno;
    socket = {};
    errno = failure;
  }
  return socket;
}

int take_socket_error(const Fd& socket) noexcept {
  int failure = 0;
  socklen_t bytes = sizeof failure;
  return ::getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &failure, &bytes) == 0 ? failure : errno;
}

void tune_connection(const Fd& socket, Duration silence) noexcept {
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  if (silence >= kForever) {
    return;
  }
  // One quiet period and then three probes make up `silence`. The kernel counts in seconds.
  constexpr int kProbes = 3;
  const auto period_s = static_cast<int>(std::clamp<std::int64_t>(
      std::chrono::duration_cast<std::chrono::seconds>(silence).count() / (kProbes + 1), 1, 32767));
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, period_s);
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, period_s);
  set_option(socket, IPPROTO_TCP, TCP_KEEPCNT, kProbes);
}

bool has_gone_silent(const Fd& socket, Duration silence) noexcept {
  tcp_info info{};
  socklen_t bytes = sizeof info;
  return ::getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, &info, &bytes) == 0 &&
         (info.tcpi_retransmits >= 2 || info.tcpi_probes >= 2) &&
         std::chrono::milliseconds(info.tcpi_last_ack_recv) >= silence;
}

int unacknowledged_bytes(const Fd& socket) noexcept {
  int bytes = 0;
  return ::ioctl(socket.get(), SIOCOUTQ, &bytes) == 0 ? bytes : 0;
}

}  // namespace wpl
