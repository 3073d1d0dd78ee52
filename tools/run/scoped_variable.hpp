// Sets an environment variable for a while.
#pragma once

#include <cstdlib>
#include <optional>
#include <stdexcept>
#include <string>

namespace warpline::tool {

class ScopedVariable {
 public:
  ScopedVariable(const std::string& name, const std::string& value) : name_(name) {
    if (const char* before = std::getenv(name.c_str())) {
      before_ = before;
    }
    if (setenv(name.c_str(), value.c_str(), 1) != 0) {
      throw std::runtime_error("cannot set the environment variable '" + name + "'");
    }
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable() {
    if (before_) {
      setenv(name_.c_str(), before_->c_str(), 1);
    } else {
      unsetenv(name_.c_str());
    }
  }

 private:
  std::string name_;
  std::optional<std::string> before_;
};

}  // namespace warpline::tool
