#pragma once

#include "memory/accelerator.hpp"

namespace wpl::cuda {

/// Null where no CUDA driver is installed. It lives until the process ends.
[[nodiscard]] Accelerator* accelerator();

}  // namespace wpl::cuda
