#include "accel/cuda/pinned_memory.hpp"

namespace wpl::cuda {

PinnedMemory::PinnedMemory(const Driver& driver, const GpuContext& context, Pages pages)
    : driver_(driver), context_(context), pages_(std::move(pages)) {
  const ContextScope scope(driver, context);
  driver.check(
      driver.cuMemHostRegister(data(), pages_.get_deleter().bytes, CU_MEMHOSTREGISTER_DEVICEMAP),
      "allocate pinned memory");
  CUdeviceptr alias = 0;
  driver.cuMemHostGetDevicePointer(&alias, data(), 0);
  if (to_address(alias) != data()) {
    driver.cuMemHostUnregister(data());
    throw Error(WPL_ERR_UNSUPPORTED, "this GPU cannot use the CPU's addresses for pinned memory");
  }
}

PinnedMemory::~PinnedMemory() {
  if (const ContextScope scope{driver_, context_, std::nothrow}) {
    driver_.cuMemHostUnregister(data());
  }
}

}  // namespace wpl::cuda
