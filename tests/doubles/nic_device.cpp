// The test NIC's devices: finding and opening them, what they say of themselves, and protection
// domains.
#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "doubles/nic_state.hpp"

namespace suite::nic {
namespace {

constexpr int kGidSlots = 8;
constexpr std::uint32_t kConnectX6 = 4123;
constexpr std::uint64_t kGuid = 0x0002'c903'0000'0001;
constexpr ibv_gid kLinkLocalGid{{0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 2, 0xc9, 3, 0, 0, 0, 1}};
/// From a range that is reserved for documentation.
constexpr ibv_gid kIpv4Gid{{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 192, 0, 2, 1}};

ibv_device** get_device_list(Nic& nic, int* count) {
  if (count != nullptr) {
    *count = static_cast<int>(nic.devices.size());
  }
  std::vector<ibv_device*>& list = nic.device_lists.emplace_back();
  for (Device& device : nic.devices) {
    list.push_back(&device);
  }
  list.push_back(nullptr);
  return list.data();
}

void free_device_list(Nic& nic, ibv_device** list) {
  if (nic.device_lists.remove_if([&](const auto& each) { return each.data() == list; }) == 0) {
    forbid("the freeing of a device list that does not exist");
  }
}

ibv_context* open_device(Nic& nic, ibv_device* device) {
  // An open context keeps its device valid too.
  const bool is_listed =
      !nic.device_lists.empty() && std::ranges::count(nic.device_lists.front(), device) != 0;
  if (!is_listed && std::ranges::none_of(nic.contexts, [&](const Context& each) {
        return each.context.device == device;
      })) {
    forbid("the opening of a device that is in no live device list");
  }
  require(!nic.failed, EIO);
  nic.was_opened = true;
  Context& opened = nic.contexts.emplace_back();
  static_cast<verbs_context&>(opened) = nic.operations;
  opened.context.device = device;
  opened.context.async_fd = opened.events.fd();
  nic.handles.insert(&opened.context);
  return &opened.context;
}

int try_close_device(Nic& nic, ibv_context* handle) {
  const Context& context = context_of(nic, handle);
  if (context.users != 0) {
    forbid("the closing of a context that still has objects");
  }
  nic.handles.erase(handle);
  erase(nic.contexts, context);
  return 0;
}

int close_device(ibv_context* handle) { return Verb<try_close_device>::call(handle) == 0 ? 0 : -1; }

int query_device(Nic& nic, ibv_context* context, ibv_device_attr* out) {
  check_handle(nic, context);
  *out = {};
  std::strcpy(out->fw_ver, "20.0.0");
  out->node_guid = out->sys_image_guid = htobe64(kGuid);
  out->vendor_id = nic.features.vendor;
  out->vendor_part_id = kConnectX6;
  out->device_cap_flags = IBV_DEVICE_RC_RNR_NAK_GEN | IBV_DEVICE_PORT_ACTIVE_EVENT;
  out->max_mr_size = nic.features.max_region_bytes;
  out->page_size_cap = ~(page_bytes() - 1);
  out->max_qp = out->max_cq = out->max_mr = out->max_pd = out->max_srq = 1 << 17;
  out->max_qp_wr = nic.features.max_qp_wr;
  out->max_srq_wr = nic.features.max_srq_wr;
  out->max_cqe = nic.features.max_cqe;
  out->max_sge = out->max_sge_rd = out->max_srq_sge = kMostSges;
  out->max_qp_rd_atom = out->max_qp_init_rd_atom = kMostReadsInFlight;
  out->max_res_rd_atom = out->max_qp * kMostReadsInFlight;
  out->atomic_cap = nic.features.atomics ? IBV_ATOMIC_HCA : IBV_ATOMIC_NONE;
  out->max_pkeys = nic.features.pkeys.size();
  out->phys_port_cnt = 1;
  return 0;
}

int query_device_ex(Nic& nic, ibv_context* context, const ibv_query_device_ex_input* input,
                    ibv_device_attr_ex* out, std::size_t bytes) {
  require((input == nullptr || input->comp_mask == 0) && bytes >= sizeof out->orig_attr, EINVAL);
  ibv_device_attr_ex all{};
  query_device(nic, context, &all.orig_attr);
  all.phys_port_cnt_ex = 1;
  if (nic.features.odp) {
    all.odp_caps.general_caps =
        IBV_ODP_SUPPORT | (nic.features.implicit_odp ? IBV_ODP_SUPPORT_IMPLICIT : 0);
    all.odp_caps.per_transport_caps.rc_odp_caps = nic.features.odp_operations;
  }
  std::memcpy(out, &all, std::min(bytes, sizeof all));
  return 0;
}

int query_port(Nic& nic, ibv_context* context, std::uint8_t port, ibv_port_attr* out,
               std::size_t bytes) {
  check_handle(nic, context);
  require(port == kPort, EINVAL);
  require(!nic.failed, EIO);
  const Device& device = device_of(context);
  ibv_port_attr all{};
  all.state = device.link_up ? IBV_PORT_ACTIVE : IBV_PORT_DOWN;
  all.phys_state = device.link_up ? 5 : 2;  // LinkUp or Polling.
  all.max_mtu = IBV_MTU_4096;
  all.active_mtu = active_mtu(nic);
  all.gid_tbl_len = kGidSlots;
  all.pkey_tbl_len = nic.features.pkeys.size();
  all.max_msg_sz = nic.features.max_message_bytes;
  all.active_width = 2;                               // Four lanes
  all.active_speed = device.facts.is_slow ? 16 : 32;  // of 14 or 25 Gb/s.
  all.lid = nic.features.infiniband ? lid_of(device) : 0;
  all.link_layer = nic.features.infiniband ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_ETHERNET;
  all.flags = nic.features.infiniband ? 0 : IBV_QPF_GRH_REQUIRED;
  std::memcpy(out, &all, std::min(bytes, sizeof all));
  // Newer headers have active_speed_ex here.
  constexpr std::size_t kExtendedSpeedOffset = 52;
  if (const std::uint32_t speed = nic.features.xdr ? 256 : 0;
      bytes >= kExtendedSpeedOffset + sizeof speed) {
    std::memcpy(reinterpret_cast<std::byte*>(out) + kExtendedSpeedOffset, &speed, sizeof speed);
  }
  return 0;
}

/// The exported function fills only the fields of the first version of the struct.
int query_old_port(Nic& nic, ibv_context* context, std::uint8_t port, _compat_ibv_port_attr* out) {
  return query_port(nic, context, port, reinterpret_cast<ibv_port_attr*>(out),
                    offsetof(ibv_port_attr, port_cap_flags2));
}

int query_gid(Nic& nic, ibv_context* context, std::uint32_t port, std::uint32_t index,
              ibv_gid_entry* out, std::uint32_t flags, std::size_t bytes) {
  check_handle(nic, context);
  require(port == kPort && index < kGidSlots && flags == 0 && bytes >= sizeof *out, EINVAL);
  const std::optional<ibv_gid_entry> entry = gid_at(nic, device_of(context), index);
  require(entry.has_value(), ENODATA);
  *out = *entry;
  return 0;
}

int try_query_pkey(Nic& nic, ibv_context* context, std::uint8_t port, int index, __be16* out) {
  check_handle(nic, context);
  require(port == kPort && index >= 0 && index < std::ssize(nic.features.pkeys), ENOENT);
  *out = htobe16(nic.features.pkeys.at(index));
  return 0;
}

int query_pkey(ibv_context* context, std::uint8_t port, int index, __be16* out) {
  return Verb<try_query_pkey>::call(context, port, index, out) == 0 ? 0 : -1;
}

ibv_pd* alloc_pd(Nic& nic, ibv_context* handle) {
  Context& context = context_of(nic, handle);
  require(!nic.failed, EIO);
  ibv_pd* domain = &nic.domains.emplace_back();
  domain->context = handle;
  ++context.users;
  nic.handles.insert(domain);
  return domain;
}

int dealloc_pd(Nic& nic, ibv_pd* handle) {
  const Domain& domain = object<Domain>(nic, handle);
  require(domain.users == 0, EBUSY);
  if (domain.parent.pd != nullptr) {
    --object<Domain>(nic, domain.parent.pd).users;
  }
  --context_of(nic, domain.context).users;
  nic.handles.erase(handle);
  erase(nic.domains, domain);
  return 0;
}

}  // namespace

Context& context_of(const Nic& nic, ibv_context* handle) {
  check_handle(nic, handle);
  return *static_cast<Context*>(verbs_get_ctx(handle));
}

ibv_mtu active_mtu(const Nic& nic) { return nic.features.infiniband ? IBV_MTU_4096 : IBV_MTU_1024; }

std::uint16_t lid_of(const Device& device) { return static_cast<std::uint16_t>(17 + device.index); }

std::optional<ibv_gid_entry> gid_at(const Nic& nic, const Device& device, std::uint32_t index) {
  const auto own = [&](ibv_gid gid) {
    gid.raw[sizeof gid.raw - 1] += static_cast<std::uint8_t>(device.index);
    return gid;
  };
  if (index >= (nic.features.infiniband && !nic.features.routers ? 1 : 4)) {
    return std::nullopt;
  }
  if (nic.features.infiniband) {
    constexpr std::array<std::uint64_t, 4> kPrefixes{0xfe80'0000'0000'0000, 0xfec0'0000'0a01'0001,
                                                     0xfec0'0000'0b01'0002, 0xfec0'0000'0000'0003};
    ibv_gid gid = own(kLinkLocalGid);
    gid.global.subnet_prefix = htobe64(kPrefixes.at(index));
    return ibv_gid_entry{gid, index, kPort, IBV_GID_TYPE_IB, 0};
  }
  // Each address comes once for each version of RoCE, the link-local one first.
  const std::uint32_t type = index % 2 == 0 ? IBV_GID_TYPE_ROCE_V1 : IBV_GID_TYPE_ROCE_V2;
  return ibv_gid_entry{own(index < 2 ? kLinkLocalGid : kIpv4Gid), index, kPort, type, 1};
}

void add_device_verbs(Nic& nic) {
  for (std::size_t index = 0; index < nic.features.device_count; ++index) {
    Device& device = nic.devices.emplace_back();
    device.index = index;
    device.facts = nic.features.devices.at(index);
    device.node_type = IBV_NODE_CA;
    device.transport_type = IBV_TRANSPORT_IB;
    const std::string name =
        fmt::format("test_nic{}{}", device.facts.is_bond ? "_bond_" : "", index);
    fmt::format_to(device.name, "{}", name);
    fmt::format_to(device.dev_name, "test_uverbs{}", index);
    fmt::format_to(device.dev_path, "/sys/class/infiniband_verbs/test_uverbs{}", index);
    fmt::format_to(device.ibdev_path, "{}/class/infiniband/{}", nic.features.sysfs, name);
  }

  nic.operations.sz = sizeof(verbs_context);
  nic.operations.query_port = Verb<query_port>::call;
  nic.operations.query_device_ex = Verb<query_device_ex>::call;
  nic.operations.context.cmd_fd = -1;
  nic.operations.context.num_comp_vectors = 1;
  nic.operations.context.abi_compat = __VERBS_ABI_IS_EXTENDED;

  nic.api.get_device_list = Verb<get_device_list>::call;
  nic.api.free_device_list = Verb<free_device_list>::call;
  nic.api.open_device = Verb<open_device>::call;
  nic.api.close_device = close_device;
  nic.api.query_device = Verb<query_device>::call;
  nic.api.query_port = Verb<query_old_port>::call;
  nic.api.query_gid_ex = Verb<query_gid>::call;
  nic.api.query_pkey = query_pkey;
  nic.api.alloc_pd = Verb<alloc_pd>::call;
  nic.api.dealloc_pd = Verb<dealloc_pd>::call;
}

}  // namespace suite::nic
