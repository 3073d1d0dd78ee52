#include "transport/verbs/gid.hpp"

#include <arpa/inet.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "base/error.hpp"

namespace wpl::verbs {
namespace {

/// An address handle holds the index in one byte, though a table may be longer.
constexpr int kUsableGids = 256;

/// How far a GID reaches, best first. RoCE v1 cannot cross a router, and link-local addresses often
/// do not.
enum class GidReach { kIpv4, kGlobalIpv6, kLinkLocal, kVersion1 };

GidReach reach_of(const ibv_gid_entry& entry) {
  if (entry.gid_type != IBV_GID_TYPE_ROCE_V2) {
    return GidReach::kVersion1;
  }
  in6_addr address{};
  std::memcpy(&address, entry.gid.raw, sizeof address);
  if (IN6_IS_ADDR_V4MAPPED(&address)) {
    return GidReach::kIpv4;
  }
  return IN6_IS_ADDR_LINKLOCAL(&address) ? GidReach::kLinkLocal : GidReach::kGlobalIpv6;
}

/// An entry of another network namespace cannot be read. Old kernels show a hole as zeros, or as
/// the link-local prefix alone.
std::optional<ibv_gid_entry> try_read_gid(ibv_context* device, std::uint8_t port, int index) {
  constexpr std::uint64_t kLinkLocalPrefix = 0xfe80ULL << 48;
  ibv_gid_entry entry{};
  if (api().query_gid_ex(device, port, index, &entry, 0, sizeof entry) != 0) {
    return std::nullopt;
  }
  const std::uint64_t prefix = be64toh(entry.gid.global.subnet_prefix);
  if (entry.gid.global.interface_id == 0 && (prefix == 0 || prefix == kLinkLocalPrefix)) {
    return std::nullopt;
  }
  entry.gid_index = index;
  return entry;
}

ibv_gid_entry read_wanted_gid(ibv_context* device, std::uint8_t port, int entries, int index) {
  if (index >= entries) {
    throw Error(WPL_ERR_UNSUPPORTED, "has only {} GID entries, but WARPLINE_GID_INDEX is {}",
                entries, index);
  }
  if (const std::optional<ibv_gid_entry> entry = try_read_gid(device, port, index)) {
    return *entry;
  }
  throw Error(WPL_ERR_UNSUPPORTED,
              "has no address at WARPLINE_GID_INDEX={} (ibv_devinfo -v lists those it has)", index);
}

std::optional<ibv_gid_entry> scan_gids(ibv_context* device, std::uint8_t port, int entries) {
  std::optional<ibv_gid_entry> best;
  for (int index = 0; index < entries && !(best && reach_of(*best) == GidReach::kIpv4); ++index) {
    const std::optional<ibv_gid_entry> entry = try_read_gid(device, port, index);
    if (entry && (!best || reach_of(*entry) < reach_of(*best))) {
      best = entry;
    }
  }
  return best;
}

/// Behind InfiniBand routers, the subnet manager gives each port a second GID, which holds its
/// FLID.
std::optional<ibv_gid_entry> read_infiniband_gid(ibv_context* device, std::uint8_t port,
                                                 int entries) {
  const std::optional<ibv_gid_entry> routable =
      entries > 1 ? try_read_gid(device, port, 1) : std::nullopt;
  return routable && floating_lid(routable->gid) != 0 ? routable : try_read_gid(device, port, 0);
}

}  // namespace

ibv_gid_entry choose_gid(ibv_context* device, std::uint8_t port, const ibv_port_attr& attributes,
                         std::optional<std::uint8_t> wanted) {
  if (wanted) {
    return read_wanted_gid(device, port, attributes.gid_tbl_len, *wanted);
  }
  const bool ethernet = attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
  const std::optional<ibv_gid_entry> entry =
      ethernet ? scan_gids(device, port, std::min(attributes.gid_tbl_len, kUsableGids))
               : read_infiniband_gid(device, port, attributes.gid_tbl_len);
  if (!entry) {
    throw Error(WPL_ERR_UNSUPPORTED, "has no GID{}",
                ethernet ? " (give its network interface an IP address)" : "");
  }
  return *entry;
}

std::string format_gid(const ibv_gid& gid) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  ::inet_ntop(AF_INET6, gid.raw, text.data(), text.size());
  return text.data();
}

}  // namespace wpl::verbs
