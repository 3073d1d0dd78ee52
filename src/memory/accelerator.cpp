#include "memory/accelerator.hpp"

#include <atomic>

#ifdef WARPLINE_HAS_CUDA
#include "memory/cuda/cuda_accelerator.hpp"
#endif

namespace wpl {
namespace {

std::atomic<Accelerator*> substitute{nullptr};

}  // namespace

Accelerator* find_accelerator() {
  if (Accelerator* accelerator = substitute.load()) {
    return accelerator;
  }
#ifdef WARPLINE_HAS_CUDA
  return cuda::accelerator();
#else
  return nullptr;
#endif
}

void substitute_accelerator(Accelerator* accelerator) { substitute.store(accelerator); }

}  // namespace wpl
