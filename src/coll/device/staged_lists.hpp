#pragma once

#include <memory>

#include "coll/call.hpp"
#include "coll/device/workspace.hpp"
#include "gpu/port_resources.hpp"

namespace wpl::coll {

/// An all-to-all-v's lists as its kernel reads them. It is kept for as long as the kernel may run.
struct StagedLists {
  /// Returns null for another collective, or if a kernel cannot reach the lists. The caller holds
  /// no comm lock.
  [[nodiscard]] static std::shared_ptr<const StagedLists> of(const Call& call, PortResources& port);

  PartLists on_gpu;
  Pool::Lease pinned;  ///< It holds those that the caller gave in host memory.
};

}  // namespace wpl::coll
