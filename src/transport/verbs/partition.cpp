#include "transport/verbs/partition.hpp"

#include <endian.h>
#include <fmt/ranges.h>

#include <vector>

#include "base/error.hpp"

namespace wpl::verbs {

Partition choose_partition(ibv_context* device, std::uint8_t port, const ibv_port_attr& attributes,
                           std::optional<std::uint16_t> wanted) {
  constexpr std::uint16_t kFullMember = 0x8000;
  if (attributes.link_layer == IBV_LINK_LAYER_ETHERNET) {
    return {};
  }
  std::vector<std::string> others;
  for (std::uint16_t index = 0; index < attributes.pkey_tbl_len; ++index) {
    __be16 raw = 0;
    const bool is_read = api().query_pkey(device, port, index, &raw) == 0;
    if (!is_read && index == 0 && !wanted) {  // The table is in sysfs, which a container may hide.
      return {};
    }
    const std::uint16_t key = is_read ? be16toh(raw) : 0;
    const auto partition = static_cast<std::uint16_t>(key & ~kFullMember);
    if (partition == 0) {  // The entry is empty.
      continue;
    }
    if ((key & kFullMember) != 0 && wanted.value_or(partition) == partition) {
      return {index, key};
    }
    others.push_back(fmt::format("{:#06x}", key));
  }
  throw Error(
      WPL_ERR_UNSUPPORTED, "is not a full member of {} (its keys are [{}])",
      wanted ? fmt::format("WARPLINE_PKEY={:#06x}", *wanted | kFullMember) : "any partition",
      fmt::join(others, ", "));
}

}  // namespace wpl::verbs
