#pragma once

#include "accel/launcher.hpp"
#include "coll/device/fallback.hpp"

namespace wpl {

/// Launches the kernel that suits the plan.
void launch_collective(Launcher& launcher, Stream stream, const CollectiveLaunch& launch,
                       unsigned blocks);

}  // namespace wpl
