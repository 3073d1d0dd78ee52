// Short names for the tests of GPU memory.
#pragma once

#include "doubles/test_accelerator.hpp"

namespace suite {

inline constexpr const char* kDirect = "cuda_ipc/direct";
inline constexpr const char* kStaged = "shm/staged";

inline TestAccelerator& gpu() { return TestAccelerator::current(); }

}  // namespace suite
