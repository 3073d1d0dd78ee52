// Runs what may crash or hang on a broken machine, such as a driver's start, in another process.
#pragma once

#include <functional>
#include <string>

namespace warpline::doctor {

struct Outcome {
  std::string output;
  std::string errors;   ///< What it wrote to stderr.
  std::string failure;  ///< Empty if it returned 0 in time.
};

/// `work` writes its results to stdout. The caller has one thread.
Outcome run_apart(const std::function<int()>& work);

}  // namespace warpline::doctor
