// Describes an operation for the library's kernels. The callers hold no comm lock.
#pragma once

#include <set>

#include "gpu/port.hpp"

namespace wpl {

/// Checks the operation. The result has as many shares as are worth a thread block each, within
/// its bound on SMs, and no scratch unless it fires a channel.
[[nodiscard]] DeviceOp make_op(const wpl_operation& operation, Port& port);

/// The channels that one launch fires. The firings of an end must not overlap.
class FiredChannels {
 public:
  /// Throws if the op fires a channel that an earlier one does.
  void add(const DeviceOp& op);

  [[nodiscard]] const std::set<std::uint64_t>& ids() const noexcept { return ids_; }

 private:
  std::set<std::uint64_t> ids_;
};

}  // namespace wpl
