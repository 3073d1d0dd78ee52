// The transports under test. The matrix, and every test of all routes, runs once for each row.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <string_view>
#include <utility>

#include "harness/job.hpp"

namespace suite {

struct Transport {
  const char* name;         ///< For test names: letters, digits and underscores.
  const char* value;        ///< Of the setting `transport`.
  const char* link;         ///< How the paths of host and staged messages begin.
  std::size_t eager_bytes;  ///< The longest host message that does not wait for its receive.
  const char* stream_path;  ///< The path of a longer one that is not read from the sender's memory.
  bool has_single_copy;
  /// The path from one GPU buffer straight to another, or null if they are staged.
  const char* gpu_path;
};

inline constexpr std::array kTransports{
    Transport{"auto", "auto", "shm", 32 * kKiB, "shm/buffered", true, "cuda_ipc/direct"},
    Transport{"shm", "shm", "shm", 32 * kKiB, "shm/buffered", true, nullptr},
    Transport{"tcp", "tcp", "tcp", 256 * kKiB, "tcp/stream", false, nullptr},
};

/// Runs the job once for each link, with the first row that uses it.
inline void run_on_every_link(Job job, const Body& body) {
  std::string_view previous_link;
  for (const Transport& transport : kTransports) {
    if (std::exchange(previous_link, transport.link) != transport.link) {
      SCOPED_TRACE(transport.link);
      job.transport = transport.value;
      run(job, body);
    }
  }
}

}  // namespace suite
