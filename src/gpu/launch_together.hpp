#pragma once

#include <span>

#include "gpu/port.hpp"

namespace wpl {

/// Starts any number of ops in one kernel, once, and holds the stream until they have ended. It
/// changes the ops, and does not use them after it returns. The caller holds no comm lock.
/// Returns the launch's counter, as launch_on() does.
LaunchCounter launch_together(Port& port, Stream stream, std::span<DeviceOp> ops);

}  // namespace wpl
