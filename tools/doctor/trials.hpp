// What only the drivers and the library can say. Each of these may crash or hang, so it is run
// apart.
#pragma once

#include <string>
#include <vector>

#include "doctor/devices.hpp"

namespace warpline::doctor {

// In these, a reason is empty if the thing works.

struct GpuTrial {
  std::string bus_id;
  std::string name;
  int capability = 0;  ///< 90 for 9.0.
  bool has_dma_buf = false;
  bool is_under_mps = false;
  bool is_exclusive = false;  ///< Its compute mode admits one process.
  std::vector<std::string> unreachable_peers;
  std::string why_no_memory;  ///< Then the rest was not tried.
  std::string nic;
  bool took_dma_buf = false;
  std::string why_unregistered;
  std::string why_no_gdrcopy;
};

struct CudaTrial {
  std::string why_not;
  bool is_broken = false;  ///< The driver is installed, and fails for another reason than no GPU.
  int version = 0;         ///< 12040 for 12.4.
  std::vector<GpuTrial> gpus;
};

CudaTrial try_cuda();

struct PortTrial {
  std::string name;
  std::string why_unusable;
  std::string why_no_paging;
  std::string why_no_implicit_paging;
};

struct RdmaTrial {
  PortTrial chosen;  ///< With the settings as they are.
  std::vector<PortTrial> ports;
};

/// Tries each active port.
RdmaTrial try_rdma(const Devices& devices);

}  // namespace warpline::doctor
