// All that the doctor learns about a machine.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "doctor/devices.hpp"
#include "doctor/topology.hpp"
#include "doctor/trials.hpp"
#include "selftest/results.hpp"

namespace warpline::doctor {

/// The result of something that was run apart.
template <class Value>
struct Tried {
  std::optional<Value> value;
  std::string failure;  ///< Empty too, if it was not run.
};

struct Examination {
  [[nodiscard]] const GpuTrial* trial_of(const Gpu& gpu) const;
  [[nodiscard]] const PortTrial* trial_of(const Port& port) const;

  Files files;
  Devices devices;  ///< With the GPUs that only CUDA knows of.
  Tried<Topology> topology = {};
  Tried<std::vector<std::string>> misspellings = {};  ///< It fails on a bad setting.
  Tried<CudaTrial> cuda = {};
  Tried<RdmaTrial> rdma = {};
  Tried<std::vector<selftest::Result>> transfers = {};  ///< It may have both a part and a failure.
};

/// With a root it only reads the files below there. Without, it examines this machine, tries its
/// drivers, and runs a short job. The caller has one thread.
Examination examine(const std::optional<std::string>& root);

}  // namespace warpline::doctor
