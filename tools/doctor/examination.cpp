#include "doctor/examination.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <warpline/warpline.hpp>

#include "doctor/apart.hpp"
#include "doctor/text.hpp"
#include "selftest/selftest.hpp"

namespace warpline::doctor {

// How they come back from the process that found them.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Node, parent, kind, bus_id, label)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(GpuTrial, bus_id, name, capability, has_dma_buf, is_under_mps,
                                   is_exclusive, unreachable_peers, why_no_memory, nic,
                                   took_dma_buf, why_unregistered, why_no_gdrcopy)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(CudaTrial, why_not, is_broken, version, gpus)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(PortTrial, name, why_unusable, why_no_paging,
                                   why_no_implicit_paging)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RdmaTrial, chosen, ports)

namespace {

template <class Value, class Find>
void find_apart(Tried<Value>& tried, Find find) {
  const Outcome outcome = run_apart([&] {
    const nlohmann::json found = find();
    tool::print("\n" + found.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
    return 0;
  });
  tried.failure = outcome.failure;
  if (outcome.failure.empty()) {  // A driver may have printed before it.
    tried.value = nlohmann::json::parse(tool::split(outcome.output, "\n").back()).get<Value>();
  }
}

void read_misspellings(Tried<std::vector<std::string>>& tried) {
  const Outcome outcome = run_apart([] {
    const Context context("log = warn");
    return 0;
  });
  tried.failure = outcome.failure;
  if (outcome.failure.empty()) {
    tried.value.emplace();
    for (const std::string& line : tool::split(outcome.errors, "\n")) {
      tried.value->push_back(line.substr(line.find(' ') + 1));  // Without the log's prefix.
    }
  }
}

void add_gpus_of_cuda(const CudaTrial& cuda, std::vector<Gpu>& gpus) {
  for (const GpuTrial& trial : cuda.gpus) {
    const auto known = std::find_if(gpus.begin(), gpus.end(),
                                    [&](const Gpu& gpu) { return gpu.pci.bus_id == trial.bus_id; });
    Gpu& gpu = known != gpus.end() ? *known : gpus.emplace_back();
    gpu.pci.bus_id = trial.bus_id;
    gpu.name = trial.name;
  }
}

void run_transfers(Tried<std::vector<selftest::Result>>& tried) {
  const Outcome outcome = run_apart([] { return selftest::launch_ranks({{}, true, true}); });
  tried.failure = outcome.failure;
  tried.value.emplace();
  for (const std::string& line : tool::split(outcome.output, "\n")) {
    if (const std::optional<selftest::Result> result = selftest::read_result(line)) {
      tried.value->push_back(*result);
    }
  }
}

template <class Trial, class Test>
const Trial* find_trial(const std::vector<Trial>& trials, Test test) {
  const auto found = std::find_if(trials.begin(), trials.end(), test);
  return found != trials.end() ? &*found : nullptr;
}

}  // namespace

const GpuTrial* Examination::trial_of(const Gpu& gpu) const {
  const auto is_its = [&](const GpuTrial& trial) { return trial.bus_id == gpu.pci.bus_id; };
  return cuda.value ? find_trial(cuda.value->gpus, is_its) : nullptr;
}

const PortTrial* Examination::trial_of(const Port& port) const {
  const auto is_its = [&](const PortTrial& trial) { return trial.name == port.name; };
  return rdma.value ? find_trial(rdma.value->ports, is_its) : nullptr;
}

Examination examine(const std::optional<std::string>& root) {
  const Files files(root.value_or("/"));
  Examination found{files, read_devices(files)};
  if (!root) {
    read_misspellings(found.misspellings);
  }
  if (found.misspellings.value) {
    find_apart(found.cuda, try_cuda);
    find_apart(found.rdma, [&] { return try_rdma(found.devices); });
    run_transfers(found.transfers);
  }
  if (found.cuda.value) {
    add_gpus_of_cuda(*found.cuda.value, found.devices.gpus);
  }
  find_apart(found.topology, [&] { return discover_topology(files, found.devices); });
  return found;
}

}  // namespace warpline::doctor
