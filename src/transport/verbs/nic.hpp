#pragma once

#include <memory>

#include "accel/accelerator.hpp"
#include "base/settings.hpp"
#include "transport/nic.hpp"

namespace wpl::verbs {

/// Opens the machine's RDMA ports. Throws an Error that says why there are none.
/// `accelerator` may be null.
[[nodiscard]] std::unique_ptr<Nic> open_nic(const Settings& settings, Accelerator* accelerator);

}  // namespace wpl::verbs
