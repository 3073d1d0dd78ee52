#include "harness/famine.hpp"

#include <dlfcn.h>

#include <atomic>
#include <new>

namespace suite {
namespace {

std::atomic<bool> is_famine = false;
std::atomic<bool> famine_lasts = false;
std::atomic<long> rations = 0;

void take_ration() {
  if (is_famine.load(std::memory_order_relaxed)) {
    if (const long left = rations--; left == 0 || (left < 0 && famine_lasts)) {
      throw std::bad_alloc();
    }
  }
}

}  // namespace

Famine::Famine(long spared, bool lasts) {
  rations = spared;
  famine_lasts = lasts;
  is_famine = true;
}

Famine::~Famine() { is_famine = false; }

bool Famine::has_struck() { return rations < 0; }

}  // namespace suite

// These call the ones that they replace, which may be a sanitizer's.
// NOLINTBEGIN(misc-new-delete-overloads,cert-dcl54-cpp)
void* operator new(std::size_t bytes) {
  static const auto kNext = reinterpret_cast<void* (*)(std::size_t)>(dlsym(RTLD_NEXT, "_Znwm"));
  suite::take_ration();
  return kNext(bytes);
}

void* operator new(std::size_t bytes, std::align_val_t alignment) {
  static const auto kNext = reinterpret_cast<void* (*)(std::size_t, std::align_val_t)>(
      dlsym(RTLD_NEXT, "_ZnwmSt11align_val_t"));
  suite::take_ration();
  return kNext(bytes, alignment);
}
// NOLINTEND(misc-new-delete-overloads,cert-dcl54-cpp)
