// Operations in stream order: how the host describes one for the library's kernels, and launches
// it. The callers hold no Pass.
#pragma once

#include "gpu/channel.hpp"
#include "gpu/port.hpp"

namespace wpl {

/// Checks the operation. The step has as many shares as are worth their blocks, and no scratch
/// unless it is a channel's.
[[nodiscard]] Step step_for(const wpl_operation& operation, Port& port);
[[nodiscard]] Step step_for(const Channel& channel, const Port& port);

/// Launches, with what it takes for the progress thread to be ready.
void enqueue(Port& port, Stream stream, Step step);
void enqueue(Port& port, Stream stream, GroupLaunch launch, bool commands_come);

void enqueue_wait(Port& port, Stream stream, Request& request, Duration timeout);

}  // namespace wpl
