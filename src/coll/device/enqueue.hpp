// Puts a collective on a stream. The caller holds no comm lock.
#pragma once

#include "coll/device/fallback.hpp"
#include "coll/device/start_waits.hpp"
#include "gpu/port.hpp"

namespace wpl {

struct StreamCollective {
  wpl_collective_kind kind;
  WorkspacePlan plan;
  ReduceQueue queue;
  unsigned blocks;
  Duration timeout;
  bool is_self_contained;         ///< It is not expected to need the progress thread.
  bool is_refused;                ///< It only holds the place of a call that returned an error.
  std::span<std::byte> poisoned;  ///< The output that a failure fills with NaN.
  WorkspaceControl* control;      ///< It may be null if the plan has no workspace.
};

void enqueue_collective(Port& port, Stream stream, const StreamCollective& collective,
                        Proxy::Starter start);

}  // namespace wpl
