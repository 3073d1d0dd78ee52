// The transports under test. The matrix, and every test of all routes, runs once for each row.
#pragma once

#include <array>

namespace suite {

struct Transport {
  const char* name;   ///< For test names: letters, digits and underscores.
  const char* value;  ///< Of the setting `transport`.
  const char* link;   ///< How the paths of host and staged messages begin.
  /// The path from one GPU buffer straight to another, or null if they are staged.
  const char* gpu_path;
};

inline constexpr std::array kTransports{
    Transport{"auto", "auto", "shm", "cuda_ipc/direct"},
    Transport{"shm", "shm", "shm", nullptr},
};

}  // namespace suite
