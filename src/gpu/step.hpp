// Describes an operation for the library's kernels. The callers hold no Pass.
#pragma once

#include "gpu/channel.hpp"
#include "gpu/port.hpp"

namespace wpl {

/// Checks the operation. The step has as many shares as are worth their blocks, and no scratch
/// unless it is a channel's.
[[nodiscard]] Step step_for(const wpl_operation& operation, Port& port);
[[nodiscard]] Step step_for(const Channel& channel, const Port& port);

}  // namespace wpl
