// Calls of the real CUDA driver.
#pragma once

#ifdef WARPLINE_HAS_CUDA

#include <cuda.h>
#include <dlfcn.h>

#include <stdexcept>
#include <string>

// Two levels, because cuda.h renames many functions with macros: cuMemAlloc is cuMemAlloc_v2.
#define SUITE_QUOTE(name) #name
#define SUITE_DRIVER(name) reinterpret_cast<decltype(&(name))>(symbol(SUITE_QUOTE(name)))
#define SUITE_CALL(name, ...) check_cuda(SUITE_DRIVER(name)(__VA_ARGS__), #name)

namespace suite {

inline void* driver() {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  return library;
}

inline void* symbol(const char* name) {
  void* found = driver() != nullptr ? dlsym(driver(), name) : nullptr;
  if (found == nullptr) {
    throw std::runtime_error(std::string("cannot find ") + name + " in libcuda.so.1");
  }
  return found;
}

inline void check_cuda(CUresult result, const char* call) {
  if (result != CUDA_SUCCESS) {
    const char* text = nullptr;
    SUITE_DRIVER(cuGetErrorName)(result, &text);
    throw std::runtime_error(std::string(call) + ": " + (text != nullptr ? text : "unknown error"));
  }
}

}  // namespace suite

#endif
