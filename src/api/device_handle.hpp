#pragma once

#include <cstring>

#include "gpu/port.hpp"

namespace wpl {

inline void check_device_version(std::uint32_t version) {
  if (version != WPL_DEVICE_VERSION) {
    throw Error(WPL_ERR_UNSUPPORTED,
                "the caller's WPL_DEVICE_VERSION is {}, and Warpline {} has only {}", version,
                wpl_version(), WPL_DEVICE_VERSION);
  }
}

/// Fills in a device handle as device.cuh reads it: the port's handle, and then `part`. The caller
/// holds no comm lock.
template <class Part, class Opaque>
void hand_out(Port& port, const Part& part, Opaque& handle) {
  static_assert(sizeof(on_gpu::PortHandle) + sizeof part <= sizeof handle);
  handle = {};
  std::memcpy(handle.opaque, &port.handle(), sizeof port.handle());
  std::memcpy(handle.opaque + sizeof port.handle() / sizeof handle.opaque[0], &part, sizeof part);
  port.job_queue().expect_untracked_waits();
  port.note_device_handle();
  port.expect_commands();
}

}  // namespace wpl
