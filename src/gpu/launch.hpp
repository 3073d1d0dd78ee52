// Puts operations on a stream. The callers hold no Pass.
#pragma once

#include "gpu/port.hpp"

namespace wpl {

/// Launches, with what it takes for the progress thread to be ready.
void enqueue(Port& port, Stream stream, Step step);
void enqueue(Port& port, Stream stream, GroupLaunch launch, bool commands_come);

void enqueue_wait(Port& port, Stream stream, Request& request, Duration timeout);

}  // namespace wpl
