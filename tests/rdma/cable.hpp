#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <string>

#include "harness/job.hpp"

namespace suite {

/// Changes the guest's cable while it lives. Outside the guest it does nothing.
class Cable {
 public:
  explicit Cable(std::string undo) : undo_(std::move(undo)) {}
  Cable(const Cable&) = delete;
  Cable& operator=(const Cable&) = delete;
  ~Cable() { change(undo_); }

  static void change(const std::string& command) {
    if (is_soft_roce_guest()) {
      // NOLINTNEXTLINE(cert-env33-c): the commands are the tests' own.
      EXPECT_EQ(std::system(("PATH=$PATH:/usr/sbin:/sbin; " + command).c_str()), 0) << command;
    }
  }

 private:
  std::string undo_;
};

}  // namespace suite
