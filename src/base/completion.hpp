#pragma once

#include "base/error.hpp"

namespace wpl {

/// Told when something that was started, such as a GPU copy, has ended.
class Completion {
 public:
  /// `failure` is null on success.
  virtual void complete(const Error* failure) = 0;

 protected:
  ~Completion() = default;
};

}  // namespace wpl
