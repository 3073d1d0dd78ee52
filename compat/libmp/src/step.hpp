#pragma once

#include <mp/device.cuh>

namespace mp {

enum class Action { kSend, kWait, kWaitWord, kWriteWord };

/// What the application asks of a stream or a kernel.
struct Order {
  Action action;
  mp_request_t request = nullptr;
  uint32_t* word = nullptr;  ///< As the GPU addresses it.
  uint32_t value = 0;
  int condition = 0;
};

/// The same, as the GPU is told it.
struct Step {
  Action action;
  int condition;
  union {
    mlx5::send_desc_t send;
    mlx5::wait_desc_t wait;
    mlx5::isem32_t word;
  };
};

}  // namespace mp
