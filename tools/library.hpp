// A library that is loaded at run time, for the life of the process.
#pragma once

#include <dlfcn.h>

#include <stdexcept>

namespace warpline::tool {

/// Throws std::runtime_error with the loader's words.
inline void* find_function(const char* library, const char* name) {
  void* const handle = dlopen(library, RTLD_NOW | RTLD_LOCAL);
  void* const function = handle != nullptr ? dlsym(handle, name) : nullptr;
  if (function == nullptr) {
    throw std::runtime_error(dlerror());
  }
  return function;
}

}  // namespace warpline::tool

// The function, typed from its header. Passing the name through two macros lets the header rename
// it first, as cuda.h does cuMemAlloc to cuMemAlloc_v2.
#define WARPLINE_QUOTE(name) #name
#define WARPLINE_FUNCTION(library, name) \
  reinterpret_cast<decltype(&(name))>(warpline::tool::find_function(library, WARPLINE_QUOTE(name)))
