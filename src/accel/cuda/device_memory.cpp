// CUDA's DeviceMemory, except for what chunks.cpp has.
#include "accel/cuda/cuda_accelerator.hpp"
#include "sys/shared_memory.hpp"

namespace wpl::cuda {

bool CudaAccelerator::find(const void* address, Allocation& found, bool makes_synchronous) {
  const CUdeviceptr pointer = to_device_pointer(address);
  if (const unsigned type = memory_type(pointer); type == 0 || type == CU_MEMORYTYPE_HOST) {
    return false;
  }
  const PointerAttributes info = query(pointer);
  const Device device = device_of(info);
  const bool legacy = info.context != nullptr && info.managed == 0;
  const bool has_async_memops = legacy && info.synchronous == 0;
  if (makes_synchronous && has_async_memops) {
    // Else cudaMemcpy and cudaMemset may return before they are done, and race with our copies.
    const ContextScope scope(driver_, context(device));
    const unsigned on = 1;
    driver_.cuPointerSetAttribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, pointer);
  }
  found = {device,
           to_address(info.base),
           info.bytes,
           info.id,
           legacy && info.legacy_ipc != 0,
           info.kind(),
           has_async_memops && !makes_synchronous};
  return true;
}

bool CudaAccelerator::is_live(const Allocation& allocation) noexcept {
  unsigned long long id = 0;  // NOLINT(google-runtime-int): the driver's type.
  driver_.pointer_attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, to_device_pointer(allocation.base),
                            &id);
  return id == allocation.id;
}

Pinned CudaAccelerator::find_pinned(std::span<std::byte> range, Device preferred) {
  const CUdeviceptr pointer = to_device_pointer(range.data());
  if (memory_type(pointer) != CU_MEMORYTYPE_HOST) {
    return {};
  }
  const PointerAttributes info = query(pointer);
  if (info.context == nullptr || pointer + range.size() > info.base + info.bytes) {
    return {};
  }
  if (CUcontext current = nullptr; preferred == kHost &&
                                   driver_.cuCtxGetCurrent(&current) == CUDA_SUCCESS &&
                                   current != info.context && current != nullptr) {
    preferred = current_device();
  }
  for (const Device device : {preferred, device_of(info)}) {
    if (std::byte* const alias = device != kHost ? writable_alias(device, range.data()) : nullptr) {
      return {device, alias};
    }
  }
  return {};
}

std::byte* CudaAccelerator::allocate_pinned(Device device, std::size_t bytes) {
  return keep_pinned(std::make_unique<PinnedMemory>(driver_, context(device), bytes));
}

std::byte* CudaAccelerator::map_pinned(Device device, const Fd& shared, std::size_t bytes) {
  return keep_pinned(std::make_unique<PinnedMemory>(driver_, context(device),
                                                    SharedMapping(shared, bytes).release()));
}

std::byte* CudaAccelerator::keep_pinned(std::unique_ptr<PinnedMemory> made) {
  std::byte* const memory = made->data();
  const std::lock_guard lock(pinned_mutex_);
  pinned_.emplace(memory, std::move(made));
  return memory;
}

void CudaAccelerator::free_pinned(Device /*device*/, std::byte* memory) noexcept {
  std::unique_lock lock(pinned_mutex_);
  const auto freed = pinned_.extract(memory);
  lock.unlock();  // Freeing waits for the GPU.
}

Allocation CudaAccelerator::allocate_shareable(Device device, std::size_t bytes,
                                               std::uint32_t filling) {
  // The driver packs smaller allocations together, and a peer that maps one would see the others.
  constexpr std::size_t kGranuleBytes = std::size_t{2} << 20;
  const ContextScope scope(driver_, context(device));
  CUdeviceptr base = 0;
  driver_.check(
      driver_.cuMemAlloc(&base, (bytes + kGranuleBytes - 1) / kGranuleBytes * kGranuleBytes),
      fmt::format("allocate {} of GPU memory", format_bytes(bytes)));
  try {
    // Use a new stream: the application's default streams may be in a capture, or waiting.
    const std::unique_ptr<CUstream_st, decltype(driver_.cuStreamDestroy)> stream(
        driver_.create_stream(), driver_.cuStreamDestroy);
    driver_.check(driver_.cuMemsetD32Async(base, filling, (bytes + 3) / 4, stream.get()),
                  "clear GPU memory");
    driver_.check(driver_.cuStreamSynchronize(stream.get()), "clear GPU memory");
    Allocation made;
    static_cast<void>(locate(to_address(base), made));
    return made;
  } catch (const Error&) {
    driver_.cuMemFree(base);
    throw;
  }
}

void CudaAccelerator::free_shareable(const Allocation& allocation) noexcept {
  if (const ContextScope scope{driver_, context(allocation.device), std::nothrow}) {
    driver_.cuMemFree(to_device_pointer(allocation.base));
  }
}

unsigned CudaAccelerator::memory_type(CUdeviceptr pointer) const noexcept {
  unsigned type = 0;
  return driver_.pointer_attribute(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, pointer, &type) == CUDA_SUCCESS
             ? type
             : 0;
}

std::byte* CudaAccelerator::writable_alias(Device device, const std::byte* address) const noexcept {
  const ContextScope scope(driver_, context(device), std::nothrow);
  if (!scope) {
    return nullptr;
  }
  std::array attributes{CU_POINTER_ATTRIBUTE_DEVICE_POINTER, CU_POINTER_ATTRIBUTE_ACCESS_FLAGS};
  CUdeviceptr alias = 0;
  unsigned access = 0;
  std::array<void*, attributes.size()> results{&alias, &access};
  driver_.cuPointerGetAttributes(attributes.size(), attributes.data(), results.data(),
                                 to_device_pointer(address));
  return access == CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READWRITE ? to_address(alias) : nullptr;
}

PointerAttributes CudaAccelerator::query(CUdeviceptr pointer) const {
  PointerAttributes info;
  std::array attributes{CU_POINTER_ATTRIBUTE_CONTEXT,
                        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                        CU_POINTER_ATTRIBUTE_RANGE_SIZE,
                        CU_POINTER_ATTRIBUTE_BUFFER_ID,
                        CU_POINTER_ATTRIBUTE_IS_MANAGED,
                        CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
                        CU_POINTER_ATTRIBUTE_SYNC_MEMOPS,
                        CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
                        CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES};
  std::array<void*, attributes.size()> results{
      &info.context, &info.ordinal,    &info.base,        &info.bytes, &info.id,
      &info.managed, &info.legacy_ipc, &info.synchronous, &info.pool,  &info.handle_types};
  driver_.check(
      driver_.cuPointerGetAttributes(attributes.size(), attributes.data(), results.data(), pointer),
      "identify a GPU pointer");
  return info;
}

}  // namespace wpl::cuda
