// A library that is loaded at run time, for the life of the process.
#pragma once

#include <dlfcn.h>

#include <stdexcept>

namespace warpline::doctor {

/// Throws std::runtime_error with the loader's words.
inline void* find_function(const char* library, const char* name) {
  void* const handle = dlopen(library, RTLD_NOW | RTLD_LOCAL);
  void* const function = handle != nullptr ? dlsym(handle, name) : nullptr;
  if (function == nullptr) {
    throw std::runtime_error(dlerror());
  }
  return function;
}

}  // namespace warpline::doctor

// The function, typed from its header. The second macro lets the header rename it first.
#define DOCTOR_QUOTE(name) #name
#define DOCTOR_FUNCTION(library, name) \
  reinterpret_cast<decltype(&(name))>(warpline::doctor::find_function(library, DOCTOR_QUOTE(name)))
