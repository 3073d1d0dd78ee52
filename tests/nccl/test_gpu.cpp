// The NCCL library's gpu.hpp on the test accelerator. Both of its GPUs are the accelerator's first.
#include "doubles/test_accelerator.hpp"
#include "nccl/src/gpu.hpp"

namespace warpline::nccl {

int count_gpus() { return 2; }

int current_gpu() { return 0; }

GpuScope::GpuScope(int /*gpu*/) {}

GpuScope::~GpuScope() { has_switched_ = false; }

void enqueue_copy(void* to, const void* from, std::size_t bytes, wpl_stream stream) {
  suite::TestAccelerator::current().streams().push(stream, [=] {
    std::memcpy(suite::TestTeam::reach(to, bytes), suite::TestTeam::reach(from, bytes), bytes);
  });
}

bool is_gpu_memory(const void* address) {
  wpl::Allocation found;
  return suite::TestAccelerator::current().look_up(address, found);
}

}  // namespace warpline::nccl
