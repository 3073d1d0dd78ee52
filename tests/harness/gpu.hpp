// Short names for the tests of GPU memory.
#pragma once

#include <gtest/gtest.h>

#include "doubles/test_accelerator.hpp"
#include "harness/checks.hpp"

namespace suite {

inline constexpr const char* kDirect = "cuda_ipc/direct";
inline constexpr const char* kStaged = "shm/staged";

inline TestAccelerator& gpu() { return TestAccelerator::current(); }

/// Returns a receive from rank 0 whose copy has started, and is held.
inline wpl_request* receive_slowly(Rank& self, Payload& payload) {
  gpu().hold_copies(true);
  wpl_request* request = irecv(self, payload, 0, 0);
  [&] {
    while (gpu().counts().batches_in_flight == 0) {
      ASSERT_EQ(wpl_test(&request, nullptr), WPL_PENDING);
    }
  }();
  return request;
}

}  // namespace suite
