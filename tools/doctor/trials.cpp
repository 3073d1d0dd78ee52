#include "doctor/trials.hpp"

#include <array>
#include <warpline/warpline.hpp>

#include "bench/quantities.hpp"
#include "library.hpp"

#ifdef WARPLINE_HAS_CUDA
#include <cuda.h>
#endif

namespace warpline::doctor {
namespace {

constexpr std::size_t kTrialBytes = 4096;

/// Returns what `attempt` returns, or else the text of what it throws.
template <class Attempt>
std::string reason_from(Attempt attempt) {
  try {
    return attempt();
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

PortTrial try_port(const std::string& name) {
  const Context context(name.empty() ? "" : "transport = verbs; nic = " + name);
  const std::vector<std::byte> memory(kTrialBytes);
  PortTrial trial{name, "", "", ""};
  trial.why_unusable = reason_from([&] {
    const Region region(memory, {&context});
    trial.name = region.nic().empty() ? name : region.nic();
    return region.reason();
  });
  if (trial.why_unusable.empty()) {
    trial.why_no_paging = reason_from(
        [&] { return Region(memory, {.context = &context, .on_demand = true}).reason(); });
    trial.why_no_implicit_paging =
        reason_from([&] { return Region::whole_address_space(&context).reason(); });
  }
  return trial;
}

#ifdef WARPLINE_HAS_CUDA

#define DOCTOR_CUDA(name) WARPLINE_FUNCTION("libcuda.so.1", name)

void check_cuda(CUresult result) {
  if (result != CUDA_SUCCESS) {
    const char* text = nullptr;
    DOCTOR_CUDA(cuGetErrorString)(result, &text);
    throw std::runtime_error(std::string(text != nullptr ? text : "the driver failed") +
                             " (CUDA error " + std::to_string(result) + ")");
  }
}

/// 0 if the driver is too old to know it.
int attribute_of(CUdevice device, CUdevice_attribute attribute) {
  int value = 0;
  return DOCTOR_CUDA(cuDeviceGetAttribute)(&value, attribute, device) == CUDA_SUCCESS ? value : 0;
}

std::string bus_id_of_gpu(CUdevice device) {
  std::array<char, 32> text{};
  check_cuda(DOCTOR_CUDA(cuDeviceGetPCIBusId)(text.data(), text.size() - 1, device));
  return bench::folded(text.data());
}

// Only a registration proves that a NIC can reach the memory, and only a mapping that GDRCopy can.
void try_gpu_memory(CUdevice device, GpuTrial& trial) {
  CUcontext gpu = nullptr;
  check_cuda(DOCTOR_CUDA(cuDevicePrimaryCtxRetain)(&gpu, device));
  check_cuda(DOCTOR_CUDA(cuCtxSetCurrent)(gpu));
  {
    const Context context("strict = off");
    const Region region = Region::allocate(kTrialBytes, {&context, true});
    trial.nic = region.nic();
    trial.took_dma_buf = region.registration() == Registration::kDmaBuf;
    trial.why_unregistered = region.reason();
    trial.why_no_gdrcopy = region.gdrcopy_reason();
  }
  check_cuda(DOCTOR_CUDA(cuCtxSetCurrent)(nullptr));
  check_cuda(DOCTOR_CUDA(cuDevicePrimaryCtxRelease)(device));
}

GpuTrial try_gpu(CUdevice device, const std::vector<CUdevice>& all) {
  // CU_DEVICE_ATTRIBUTE_MPS_ENABLED, which older toolkits lack.
  constexpr auto kMpsEnabled = static_cast<CUdevice_attribute>(133);
  GpuTrial trial;
  std::array<char, 256> name{};
  check_cuda(DOCTOR_CUDA(cuDeviceGetName)(name.data(), name.size() - 1, device));
  trial.name = name.data();
  trial.bus_id = bus_id_of_gpu(device);
  trial.capability = 10 * attribute_of(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                     attribute_of(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  trial.has_dma_buf = attribute_of(device, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) != 0;
  trial.is_under_mps = attribute_of(device, kMpsEnabled) != 0;
  trial.is_exclusive =
      attribute_of(device, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE) == CU_COMPUTEMODE_EXCLUSIVE_PROCESS;
  for (const CUdevice peer : all) {
    int can = 0;
    if (peer != device && DOCTOR_CUDA(cuDeviceCanAccessPeer)(&can, device, peer) == CUDA_SUCCESS &&
        can == 0) {
      trial.unreachable_peers.push_back(bus_id_of_gpu(peer));
    }
  }
  trial.why_no_memory = reason_from([&] {
    try_gpu_memory(device, trial);
    return "";
  });
  return trial;
}

void try_gpus(CudaTrial& trial) {
  const CUresult started = DOCTOR_CUDA(cuInit)(0);
  trial.is_broken = started != CUDA_ERROR_NO_DEVICE && started != CUDA_ERROR_STUB_LIBRARY;
  check_cuda(started);
  int count = 0;
  check_cuda(DOCTOR_CUDA(cuDriverGetVersion)(&trial.version));
  check_cuda(DOCTOR_CUDA(cuDeviceGetCount)(&count));
  std::vector<CUdevice> all(static_cast<std::size_t>(count));
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    check_cuda(DOCTOR_CUDA(cuDeviceGet)(&all[static_cast<std::size_t>(ordinal)], ordinal));
  }
  for (const CUdevice device : all) {
    trial.gpus.push_back(try_gpu(device, all));
  }
  trial.is_broken = false;
}

#else

void try_gpus(CudaTrial& /*trial*/) { throw std::runtime_error("this build has no CUDA support"); }

#endif

}  // namespace

CudaTrial try_cuda() {
  CudaTrial trial;
  trial.why_not = reason_from([&] {
    try_gpus(trial);
    return "";
  });
  return trial;
}

RdmaTrial try_rdma(const Devices& devices) {
  RdmaTrial trial{try_port(""), {}};
  for (const Nic& nic : devices.nics) {
    for (const Port& port : nic.ports) {
      if (port.is_active() && !nic.is_for_libfabric()) {
        trial.ports.push_back(try_port(port.name));
      }
    }
  }
  return trial;
}

}  // namespace warpline::doctor
