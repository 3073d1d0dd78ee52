#pragma once

#include <memory>

#include "memory/accelerator.hpp"

namespace wpl {

class Guard;

/// Uses the accelerator's own engine, or the device's Worklist when the guard forbids that.
[[nodiscard]] std::unique_ptr<CopyEngine> make_guarded_engine(Guard& guard,
                                                              Accelerator& accelerator,
                                                              Device device);

}  // namespace wpl
