#pragma once

#include <dlfcn.h>

#include <string>

#include "base/error.hpp"

namespace wpl {

/// A library loaded at run time. It is never unloaded: drivers leave threads and handlers behind.
class Library {
 public:
  explicit Library(const char* name) : name_(name), handle_(::dlopen(name, RTLD_NOW | RTLD_LOCAL)) {
    if (handle_ == nullptr) {
      throw Error(WPL_ERR_UNSUPPORTED, "cannot load {}: {}", name, ::dlerror());
    }
  }

  template <class Function>
  [[nodiscard]] Function* find(const char* symbol) const {
    void* address = ::dlsym(handle_, symbol);
    if (address == nullptr) {
      throw Error(WPL_ERR_UNSUPPORTED, "{} is too old: it has no {}", name_, symbol);
    }
    return reinterpret_cast<Function*>(address);
  }

 private:
  const char* name_;
  void* handle_;
};

}  // namespace wpl
