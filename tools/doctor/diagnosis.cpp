#include "doctor/diagnosis.hpp"

#include <fmt/format.h>
#include <warpline/warpline.h>

#include <array>
#include <nlohmann/json.hpp>

#include "doctor/text.hpp"
#include "selftest/selftest.hpp"

namespace warpline::doctor {
namespace {

using Json = nlohmann::json;

/// Rises when a field goes or changes its meaning, and not when one is added.
constexpr int kDiagnosisVersion = 1;

const char* status_name(Status status) {
  constexpr std::array kNames{"ok", "note", "warning", "problem", "unknown"};
  return kNames.at(static_cast<std::size_t>(status));
}

/// One kind of transfer, and what became of it on this machine and over the network.
struct Route {
  std::string transfer;
  std::array<const selftest::Result*, 2> results{};
};

std::vector<Route> routes_of(const std::vector<selftest::Result>& results) {
  std::vector<Route> routes;
  for (const selftest::Result& result : results) {
    if (result.verdict == selftest::Verdict::kSkipped) {
      continue;
    }
    const auto known = std::find_if(routes.begin(), routes.end(), [&](const Route& route) {
      return route.transfer == result.transfer;
    });
    Route& route = known != routes.end() ? *known : routes.emplace_back(Route{result.transfer});
    route.results[result.setup == selftest::kNetworkSetup ? 1 : 0] = &result;
  }
  return routes;
}

// ---- Text --------------------------------------------------------------------------------------

std::string nics_text(const std::vector<Nic>& nics) {
  std::string text;
  for (const Nic& nic : nics) {
    text += tool::wrap("  ", fmt::format("{}: {}, firmware {}", nic.name,
                                         nic.pci.bus_id.empty() ? "not on PCI" : nic.pci.bus_id,
                                         nic.firmware.value_or("unknown")));
    for (const Port& port : nic.ports) {
      text += tool::wrap(
          "    ", fmt::format("port {}: {}, {}, {}", port.name, port.state.value_or("unknown"),
                              port.link_layer.value_or("unknown"), port.rate.value_or("unknown")));
      for (const Gid& gid : port.gids) {
        text += tool::wrap("      ", fmt::format("GID {}: {}, {}{}", gid.index, gid.address,
                                                 gid.type.value_or("unknown"),
                                                 gid.interface ? ", " + *gid.interface : ""));
      }
    }
  }
  return text.empty() ? "" : "\nRDMA devices\n" + text;
}

std::string findings_text(const Findings& findings) {
  std::string text;
  for (const Finding& finding : findings.all()) {
    const std::string lead =
        fmt::format("  {:<8} {:<17}", status_name(finding.status), finding.check);
    const std::string indent(lead.size(), ' ');
    const std::string subjects =
        finding.subjects.empty() ? "" : tool::join(finding.subjects) + ": ";
    text += tool::wrap(lead, subjects + finding.summary) +
            tool::wrap(indent + "Cost: ", finding.cost) +
            tool::wrap(indent + "Fix:  ", finding.fix);
  }
  return fmt::format("\nFindings (problems: {}, warnings: {}, unknown: {})\n{}",
                     findings.count(Status::kProblem), findings.count(Status::kWarning),
                     findings.count(Status::kUnknown), text);
}

std::string paths_text(const Examination& found) {
  if (!found.transfers.value || found.transfers.value->empty()) {
    return "\nPaths\n  unknown: no transfer was run\n";
  }
  const auto columns = [](std::string_view transfer, std::string_view near, std::string_view far) {
    return fmt::format("{:<28}{:<29} {}\n", transfer, near, far);
  };
  const auto outcome = [](const selftest::Result* result) {
    return result != nullptr ? selftest::outcome_text(*result) : "unknown";
  };
  std::string text = "\n" + columns("Paths", "on this machine", "to a machine like it");
  for (const Route& route : routes_of(*found.transfers.value)) {
    text += columns("  " + route.transfer, outcome(route.results[0]), outcome(route.results[1]));
  }
  for (const selftest::Result& result : *found.transfers.value) {
    if (result.setup == selftest::kNetworkSetup && result.transfer == selftest::kWholeSetup &&
        result.verdict == selftest::Verdict::kSkipped) {
      text += tool::wrap("  ", "The network was not tried: " + result.note);
    }
  }
  return text;
}

// ---- JSON --------------------------------------------------------------------------------------

template <class Value>
Json or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

Json unless_empty(const std::string& text) { return text.empty() ? Json() : Json(text); }

template <class Entry, class Describe>
Json list_json(const std::vector<Entry>& entries, Describe describe) {
  Json list = Json::array();
  for (const Entry& entry : entries) {
    list.push_back(describe(entry));
  }
  return list;
}

Json pci_json(const PciDevice& device) {
  return {{"bus_id", unless_empty(device.bus_id)},
          {"driver", or_null(device.driver)},
          {"lanes", or_null(device.lanes)},
          {"most_lanes", or_null(device.most_lanes)},
          {"iommu", or_null(device.iommu)}};
}

Json gpu_json(const Gpu& gpu) {
  return {{"name", or_null(gpu.name)},
          {"pci", pci_json(gpu.pci)},
          {"bar1_bytes", or_null(gpu.bar1_bytes)}};
}

Json gid_json(const Gid& gid) {
  return {{"index", gid.index},
          {"address", gid.address},
          {"type", or_null(gid.type)},
          {"interface", or_null(gid.interface)}};
}

Json port_json(const Port& port) {
  return {{"name", port.name},
          {"state", or_null(port.state)},
          {"link_layer", or_null(port.link_layer)},
          {"rate", or_null(port.rate)},
          {"gids", list_json(port.gids, gid_json)}};
}

Json nic_json(const Nic& nic) {
  return {{"name", nic.name},
          {"pci", pci_json(nic.pci)},
          {"firmware", or_null(nic.firmware)},
          {"ports", list_json(nic.ports, port_json)}};
}

Json node_json(const Node& node) {
  return {{"parent", node.parent >= 0 ? Json(node.parent) : Json()},
          {"kind", node.kind},
          {"bus_id", unless_empty(node.bus_id)},
          {"label", node.label}};
}

Json finding_json(const Finding& finding) {
  return {{"check", finding.check},
          {"status", status_name(finding.status)},
          {"subjects", finding.subjects},
          {"summary", finding.summary},
          {"cost", unless_empty(finding.cost)},
          {"fix", unless_empty(finding.fix)}};
}

Json route_json(const Route& route) {
  const auto paths = [](const selftest::Result* result) {
    return result != nullptr ? Json(result->paths) : Json();
  };
  return {{"transfer", route.transfer},
          {"local", paths(route.results[0])},
          {"network", paths(route.results[1])}};
}

}  // namespace

std::string diagnosis_text(const Examination& found, const Findings& findings) {
  const std::string heading =
      fmt::format("Warpline {} on Linux {}", wpl_version(),
                  found.files.line("proc/sys/kernel/osrelease").value_or("unknown"));
  return heading + "\n\nTopology\n" +
         (found.topology.value ? draw(*found.topology.value) : "  unknown\n") +
         nics_text(found.devices.nics) + findings_text(findings) + paths_text(found);
}

std::string diagnosis_json(const Examination& found, const Findings& findings) {
  const std::optional<Topology>& topology = found.topology.value;
  const auto& transfers = found.transfers.value;
  const Json document{{"format_version", kDiagnosisVersion},
                      {"warpline", wpl_version()},
                      {"kernel", or_null(found.files.line("proc/sys/kernel/osrelease"))},
                      {"gpu_driver", or_null(found.devices.nvidia_version)},
                      {"gpus", list_json(found.devices.gpus, gpu_json)},
                      {"nics", list_json(found.devices.nics, nic_json)},
                      {"topology", topology ? list_json(*topology, node_json) : Json()},
                      {"findings", list_json(findings.all(), finding_json)},
                      {"paths", transfers ? list_json(routes_of(*transfers), route_json) : Json()}};
  return document.dump(1, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace warpline::doctor
