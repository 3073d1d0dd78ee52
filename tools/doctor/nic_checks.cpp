#include <fmt/format.h>

#include "doctor/findings.hpp"

namespace warpline::doctor {
namespace {

constexpr const char* kTcpCost =
    "Other machines are reached by TCP, which costs the CPU more and has a longer latency.";
constexpr const char* kPortCost = "Warpline cannot use the port, and takes TCP if it has no other.";

bool has_active_port(const Devices& devices) {
  return std::any_of(devices.nics.begin(), devices.nics.end(), [](const Nic& nic) {
    return std::any_of(nic.ports.begin(), nic.ports.end(), std::mem_fn(&Port::is_active));
  });
}

void check_rdma(const Examination& found, Findings& findings) {
  const Devices& devices = found.devices;
  const bool has_none = devices.nics.empty() && devices.libfabric_nics.empty();
  const std::optional<RdmaTrial>& trial = found.rdma.value;
  if (!found.rdma.failure.empty()) {
    findings.add(
        {"rdma", Status::kProblem, "the NIC's library was tried, and " + found.rdma.failure,
         "A comm across machines may do the same.",
         "See that ibv_devinfo or fi_info works, or set WARPLINE_TRANSPORT=cuda_ipc,tcp."});
  } else if (trial && trial->chosen.why_unusable.empty()) {
    findings.add({"rdma", Status::kOk, "a rank with no GPU takes " + trial->chosen.name});
  } else if (trial && !devices.nics.empty()) {
    findings.add({"rdma", Status::kWarning, trial->chosen.why_unusable, kTcpCost,
                  "See the findings about its ports, and WARPLINE_NIC and WARPLINE_TRANSPORT. The "
                  "packages libibverbs1 and ibverbs-providers must be installed."});
  } else if (devices.nics.empty() && !devices.idle_adapters.empty()) {
    for (const std::string& bus_id : devices.idle_adapters) {
      findings.add({"rdma", Status::kWarning, "a Mellanox adapter has no RDMA device", kTcpCost,
                    "Run `modprobe mlx5_ib`, or give the container the device."},
                   bus_id);
    }
  } else if (has_none && (trial || devices.has_pci_list)) {
    findings.add({"rdma", Status::kNote, "there is no RDMA device", kTcpCost,
                  "Nothing, for jobs on one machine. Others gain from InfiniBand or RoCE."});
  } else if (has_none) {
    findings.add({"rdma", Status::kUnknown, "/sys lists no PCI devices"});
  }
}

Finding judge_libfabric(const Examination& found) {
  const std::optional<RdmaTrial>& trial = found.rdma.value;
  if (!trial) {
    return {"libfabric", Status::kUnknown, "the NIC needs libfabric, which was not asked"};
  }
  // Its NICs are named "provider/domain".
  if (trial->chosen.name.find('/') != std::string::npos) {
    return {"libfabric", Status::kOk, "it drives " + trial->chosen.name};
  }
  const std::string& why = trial->chosen.why_unusable;
  return {
      "libfabric", Status::kWarning, why.empty() ? "the NIC is not driven by it" : why,
      "Other machines are reached by a slower way.",
      "Install the libfabric of the NIC's vendor, and see that `fi_info -t FI_EP_RDM` lists the "
      "NIC. WARPLINE_TRANSPORT must allow ofi."};
}

Finding judge_port(const Examination& found, const Nic& nic, const Port& port) {
  const PortTrial* const trial = found.trial_of(port);
  if (!port.state) {
    return {"port", Status::kUnknown, "its state cannot be read"};
  }
  if (port.state == "INIT" || port.state == "ARMED") {
    return {"port", Status::kWarning, "it has a link, but is not active", kPortCost,
            "Start a subnet manager, such as opensm, on one machine or switch of the fabric."};
  }
  if (!port.is_active()) {
    return {"port", has_active_port(found.devices) ? Status::kNote : Status::kWarning,
            fmt::format("it is down ({})", port.physical_state.value_or("unknown")), kPortCost,
            "Check the cable and the switch. On Ethernet, bring the interface up."};
  }
  if (nic.has_device_file == false && (trial == nullptr || !trial->why_unusable.empty())) {
    return {"port", Status::kWarning, "it has no file in /dev/infiniband", kPortCost,
            "Run `modprobe ib_uverbs`, or start the container with --device /dev/infiniband."};
  }
  if (trial != nullptr && !trial->why_unusable.empty()) {
    return {"port", Status::kWarning, trial->why_unusable, kPortCost,
            "See that ibv_devinfo shows it. Warpline needs reliable connections, which iWARP "
            "devices do not give it."};
  }
  return {"port", Status::kOk,
          fmt::format("active, {}, {}", port.link_layer.value_or("unknown"),
                      port.rate.value_or("unknown"))};
}

Finding judge_roce_addresses(const Port& port) {
  const auto has = [&](auto test) { return std::any_of(port.gids.begin(), port.gids.end(), test); };
  if (has([](const Gid& gid) {
        return gid.type == "RoCE v2" && !gid.address.starts_with("fe80:");
      })) {
    return {"gid", Status::kOk, "there is a RoCE v2 address that routers pass"};
  }
  if (has([](const Gid& gid) { return !gid.type; })) {
    return {"gid", Status::kUnknown, "the types of its GIDs cannot be read"};
  }
  return {"gid", Status::kWarning,
          port.gids.empty() ? "it has no GID" : "its GIDs are all link-local or RoCE v1",
          "Peers behind a router cannot be reached, and are lost at the first message.",
          "Give the port's network interface an IP address."};
}

Finding judge_paging(const PortTrial* trial) {
  constexpr const char* kFix =
      "If the program needs it, use a NIC that has it, and a kernel with "
      "CONFIG_INFINIBAND_ON_DEMAND_PAGING.";
  if (trial == nullptr || !trial->why_unusable.empty()) {
    return {"on_demand_paging", Status::kUnknown, "the NIC was not asked"};
  }
  if (!trial->why_no_paging.empty()) {
    return {"on_demand_paging", Status::kNote, "there is none",
            "A region must be pinned: one that asks to be paged on demand is refused.", kFix};
  }
  if (!trial->why_no_implicit_paging.empty()) {
    return {"on_demand_paging", Status::kNote, "it works for ranges only",
            "A region of the whole address space is refused.", kFix};
  }
  return {"on_demand_paging", Status::kOk, "it works for ranges and the whole address space"};
}

}  // namespace

void check_nics(const Examination& found, Findings& findings) {
  check_rdma(found, findings);
  if (!found.devices.libfabric_nics.empty()) {
    findings.add(judge_libfabric(found), found.devices.libfabric_nics.front());
  }
  for (const Nic& nic : found.devices.nics) {
    for (const Port& port : nic.ports) {
      findings.add(judge_port(found, nic, port), port.name);
      if (port.is_active() && port.link_layer == "Ethernet") {
        findings.add(judge_roce_addresses(port), port.name);
      }
      if (port.is_active() && !nic.is_for_libfabric()) {
        findings.add(judge_paging(found.trial_of(port)), port.name);
      }
    }
  }
}

}  // namespace warpline::doctor
