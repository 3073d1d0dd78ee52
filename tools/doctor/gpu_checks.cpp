#include <fmt/format.h>

#include "bench/quantities.hpp"
#include "doctor/findings.hpp"
#include "doctor/text.hpp"

namespace warpline::doctor {
namespace {

constexpr const char* kNoGpuMemory = "Nothing can be sent from or to that GPU's memory.";

Finding judge_driver(const Examination& found) {
  constexpr const char* kCost = "Only host memory can be used.";
  constexpr const char* kFix =
      "See that nvidia-smi works, and that libcuda.so.1 has the kernel module's version. A "
      "container needs --gpus, and Warpline needs the CUDA toolkit when it is built.";
  const Devices& devices = found.devices;
  const std::optional<CudaTrial>& cuda = found.cuda.value;
  if (!found.cuda.failure.empty()) {
    return {"gpu_driver", Status::kProblem, "CUDA was tried, and " + found.cuda.failure, kCost,
            kFix};
  }
  if (cuda && !cuda->why_not.empty() && (cuda->is_broken || !devices.gpus.empty())) {
    return {"gpu_driver", Status::kProblem, "CUDA cannot start: " + cuda->why_not, kCost, kFix};
  }
  if (devices.gpus.empty()) {
    const bool is_sure = cuda || devices.has_pci_list;
    return is_sure ? Finding{"gpu_driver", Status::kOk, "there is no NVIDIA GPU to use"}
                   : Finding{"gpu_driver", Status::kUnknown, "/sys lists no PCI devices"};
  }
  if (!cuda && !devices.nvidia_version) {
    return {"gpu_driver", Status::kUnknown, "/proc/driver/nvidia/version cannot be read"};
  }
  std::string summary = "version " + devices.nvidia_version.value_or("unknown");
  summary += devices.is_nvidia_open ? ", open kernel module" : "";
  summary +=
      cuda ? fmt::format(", CUDA {}.{}", cuda->version / 1000, cuda->version % 1000 / 10) : "";
  return {"gpu_driver", Status::kOk, summary};
}

Finding judge_gpu(const Examination& found, const Gpu& gpu) {
  constexpr int kTuring = 75;
  const GpuTrial* const trial = found.trial_of(gpu);
  if (trial == nullptr && gpu.pci.driver && gpu.pci.driver != "nvidia") {
    return {
        "gpu", gpu.pci.driver == "vfio-pci" ? Status::kNote : Status::kProblem,
        gpu.pci.driver->empty() ? "no driver is bound to it" : "its driver is " + *gpu.pci.driver,
        kNoGpuMemory, "Install NVIDIA's driver, and let the module nvidia have the device."};
  }
  if (trial == nullptr && found.cuda.value) {
    return {"gpu", Status::kNote, "CUDA does not show it to this process", kNoGpuMemory,
            "If it should, see CUDA_VISIBLE_DEVICES and the container's options."};
  }
  if (trial == nullptr) {
    return {"gpu", Status::kOk, gpu.name.value_or("the module nvidia has it")};
  }
  const std::string summary = fmt::format("{}, compute capability {}.{}", trial->name,
                                          trial->capability / 10, trial->capability % 10);
  if (trial->capability < kTuring) {
    return {"gpu", Status::kProblem, summary, "Warpline's kernels cannot run on it.",
            "Use a GPU of compute capability 7.5 or later."};
  }
  if (!trial->why_no_memory.empty()) {
    return {"gpu", Status::kProblem, "it cannot be used: " + trial->why_no_memory, kNoGpuMemory,
            "See with nvidia-smi whether it is full, or held by another process."};
  }
  return {"gpu", Status::kOk, summary};
}

/// The kernel keeps 15 letters of a name.
bool runs_mps_daemon(const Files& files) {
  const std::vector<std::string> names = files.list("proc");
  return std::any_of(names.begin(), names.end(), [&](const std::string& name) {
    return to_number(name) && files.line("proc/" + name + "/comm") == "nvidia-cuda-mps";
  });
}

Finding judge_mps(const Examination& found, const GpuTrial* trial) {
  constexpr const char* kFix =
      "If ranks share a GPU, run `nvidia-cuda-mps-control -d` first, with their "
      "CUDA_MPS_PIPE_DIRECTORY.";
  if (trial != nullptr && trial->is_under_mps) {
    return {"mps", Status::kOk, "processes share the GPU through MPS"};
  }
  if (runs_mps_daemon(found.files)) {
    return trial == nullptr
               ? Finding{"mps", Status::kOk, "its daemon is running"}
               : Finding{"mps", Status::kUnknown,
                         "its daemon is running, but the driver does not say that we use it", "",
                         "Give the ranks the daemon's CUDA_MPS_PIPE_DIRECTORY."};
  }
  if (trial != nullptr && trial->is_exclusive) {
    return {"mps", Status::kNote, "it is off, and the compute mode admits one process",
            "A second rank on the same GPU cannot start.", kFix};
  }
  return {"mps", Status::kNote, "it is off",
          "Processes that share a GPU take turns on it, so a message between them costs about "
          "0.17 ms and not 7 us.",
          kFix};
}

Finding judge_bar1(const Examination& found, const Gpu& gpu) {
  constexpr std::uint64_t kSmallBytes = std::uint64_t{1} << 30;
  if (!gpu.bar1_bytes) {
    return {"bar1", Status::kUnknown, "/sys does not give its size"};
  }
  const std::string summary = "the window is " + bench::format_bytes(*gpu.bar1_bytes);
  if (*gpu.bar1_bytes >= kSmallBytes) {
    return {"bar1", Status::kOk, summary};
  }
  return {"bar1", found.devices.nics.empty() ? Status::kNote : Status::kWarning, summary,
          "NICs and GDRCopy can map no more GPU memory than that at once, and the rest is staged.",
          "Turn on Resizable BAR and Above 4G Decoding in the firmware, if the GPU supports them."};
}

Finding judge_gdrcopy(const Examination& found, const GpuTrial* trial) {
  const bool was_tried = trial != nullptr && trial->why_no_memory.empty();
  if (was_tried ? trial->why_no_gdrcopy.empty() : found.files.exists("sys/module/gdrdrv")) {
    return {"gdrcopy", Status::kOk, was_tried ? "it has mapped GPU memory" : "gdrdrv is loaded"};
  }
  if (!was_tried && !found.files.exists("sys/module")) {
    return {"gdrcopy", Status::kUnknown, "/sys lists no modules"};
  }
  return {"gdrcopy", Status::kNote, was_tried ? trial->why_no_gdrcopy : "gdrdrv is not loaded",
          "Small messages in GPU regions need a kernel, where the CPU could have copied them.",
          "Install GDRCopy's libgdrapi.so.2, and load its module gdrdrv."};
}

constexpr const char* kStagedCost =
    "Over RDMA, GPU memory is staged through the host, with one more copy on each side.";

Finding judge_dma_buf(const Examination& found, const GpuTrial* trial) {
  constexpr std::pair<Number, Number> kFirstKernel{5, 12};  // That lets a NIC take one.
  const std::string release = found.files.line("proc/sys/kernel/osrelease").value_or("");
  const std::pair kernel{to_number(release), to_number(release.substr(release.find('.') + 1))};
  const auto lacking = [](const std::string& summary) {
    return Finding{"dma_buf", Status::kNote, summary, "A NIC then needs the peer-memory module.",
                   "Use NVIDIA's open kernel module, on Linux 5.12 or later."};
  };
  if (trial != nullptr) {
    return trial->has_dma_buf ? Finding{"dma_buf", Status::kOk, "the driver can export GPU memory"}
                              : lacking("the driver cannot export GPU memory");
  }
  if (!found.devices.nvidia_version || !kernel.first) {
    return {"dma_buf", Status::kUnknown,
            "the versions of the driver and the kernel cannot be read"};
  }
  if (!found.devices.is_nvidia_open) {
    return lacking("the proprietary kernel module cannot export GPU memory");
  }
  return kernel < kFirstKernel ? lacking("Linux " + release + " is too old for a NIC to take one")
                               : Finding{"dma_buf", Status::kOk,
                                         "the open kernel module and Linux are recent enough"};
}

Finding judge_peer_memory(const Files& files) {
  if (files.exists("sys/module/nvidia_peermem/version")) {
    return {"peer_memory", Status::kOk, "nvidia_peermem is loaded"};
  }
  if (files.exists("sys/kernel/mm/memory_peers/nv_mem/version") ||
      files.exists("sys/kernel/mm/memory_peers/nv_mem_nc/version")) {
    return {"peer_memory", Status::kOk, "a module such as nv_peer_mem is loaded"};
  }
  if (!files.exists("sys/module")) {
    return {"peer_memory", Status::kUnknown, "/sys lists no modules"};
  }
  return {"peer_memory", Status::kNote, "nvidia_peermem is not loaded", "A NIC then needs dma-buf.",
          "If that is missing too, run `modprobe nvidia_peermem`."};
}

Finding judge_gpudirect(const GpuTrial* trial, Status dma_buf, Status peer_memory) {
  constexpr const char* kFix =
      "Use NVIDIA's open kernel module on Linux 5.12 or later, or run `modprobe nvidia_peermem`.";
  if (trial != nullptr && !trial->nic.empty()) {
    return trial->why_unregistered.empty()
               ? Finding{"gpudirect", Status::kOk,
                         fmt::format("{} has registered its memory by {}", trial->nic,
                                     trial->took_dma_buf ? "dma-buf" : "the peer-memory module")}
               : Finding{"gpudirect", Status::kWarning, trial->why_unregistered, kStagedCost, kFix};
  }
  if (dma_buf == Status::kNote && peer_memory == Status::kNote) {
    return {"gpudirect", Status::kWarning, "there is neither dma-buf nor a peer-memory module",
            kStagedCost, kFix};
  }
  return {"gpudirect", Status::kUnknown, "no NIC was asked to register GPU memory"};
}

void check_usable_gpu(const Examination& found, const Gpu& gpu, Findings& findings) {
  const GpuTrial* const trial = found.trial_of(gpu);
  const std::string& subject = gpu.pci.bus_id;
  const Finding dma_buf = judge_dma_buf(found, trial);
  const Finding peer_memory = judge_peer_memory(found.files);
  findings.add(judge_mps(found, trial), subject);
  findings.add(judge_bar1(found, gpu), subject);
  findings.add(judge_gdrcopy(found, trial), subject);
  findings.add(dma_buf, subject);
  findings.add(peer_memory);
  if (!found.devices.nics.empty()) {
    findings.add(judge_gpudirect(trial, dma_buf.status, peer_memory.status), subject);
  }
  if (trial != nullptr && !trial->unreachable_peers.empty()) {
    findings.add({"peer_access", Status::kWarning,
                  "it cannot reach the memory of " + tool::join(trial->unreachable_peers),
                  "Messages between those GPUs are staged through the host.",
                  "Put ranks that talk much on GPUs that `nvidia-smi topo -p2p r` shows as OK."},
                 subject);
  }
}

}  // namespace

void check_gpus(const Examination& found, Findings& findings) {
  findings.add(judge_driver(found));
  for (const Gpu& gpu : found.devices.gpus) {
    findings.add(judge_gpu(found, gpu), gpu.pci.bus_id);
  }
  for (const Gpu& gpu : found.devices.gpus) {
    if (found.trial_of(gpu) != nullptr || (!found.cuda.value && gpu.pci.driver == "nvidia")) {
      check_usable_gpu(found, gpu, findings);
    }
  }
}

}  // namespace warpline::doctor
