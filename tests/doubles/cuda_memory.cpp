#include "doubles/cuda_memory.hpp"

#include <stdexcept>

#ifdef WARPLINE_HAS_CUDA

#include <sys/mman.h>

#include <cstring>
#include <vector>

#include "doubles/cuda_driver.hpp"
#include "harness/where.hpp"

namespace suite {
namespace {

CUdeviceptr address_of(std::span<std::byte> range) {
  return reinterpret_cast<CUdeviceptr>(range.data());
}

void map_new_chunk(CUdeviceptr address, Kind kind) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  if (kind == Kind::kCudaExportable) {
    properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    properties.allocFlags.gpuDirectRDMACapable = 1;
  }
  CUmemGenericAllocationHandle chunk = 0;
  SUITE_CALL(cuMemCreate, &chunk, kChunkBytes, &properties, 0);
  SUITE_CALL(cuMemMap, address, kChunkBytes, 0, chunk, 0);
  SUITE_CALL(cuMemRelease, chunk);
  const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  SUITE_CALL(cuMemSetAccess, address, kChunkBytes, &access, 1);
}

CUdeviceptr map_chunks(std::size_t bytes, Kind kind) {
  CUdeviceptr base = 0;
  SUITE_CALL(cuMemAddressReserve, &base, bytes, kChunkBytes, 0, 0);
  for (std::size_t offset = 0; offset < bytes; offset += kChunkBytes) {
    map_new_chunk(base + offset, kind);
  }
  return base;
}

CUmemoryPool make_exportable_pool() {
  CUmemPoolProps properties{};
  properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.handleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  CUmemoryPool pool = nullptr;
  SUITE_CALL(cuMemPoolCreate, &pool, &properties);
  return pool;
}

void unmap_chunks(CUdeviceptr base, std::size_t bytes) {
  for (std::size_t offset = 0; offset < bytes; offset += kChunkBytes) {
    SUITE_CALL(cuMemUnmap, base + offset, kChunkBytes);
  }
  SUITE_CALL(cuMemAddressFree, base, bytes);
}

class CudaMemory : public Memory {
 public:
  explicit CudaMemory(Kind kind) : kind_(kind) {}

  std::byte* allocate(std::size_t bytes) override {
    CUdeviceptr base = 0;
    if (kind_ == Kind::kCuda) {
      SUITE_CALL(cuMemAlloc, &base, bytes);
    } else if (kind_ == Kind::kCudaManaged) {
      SUITE_CALL(cuMemAllocManaged, &base, bytes, CU_MEM_ATTACH_GLOBAL);
    } else if (kind_ == Kind::kCudaPool) {
      SUITE_CALL(cuMemAllocAsync, &base, bytes, nullptr);
      SUITE_CALL(cuStreamSynchronize, nullptr);
    } else if (kind_ == Kind::kCudaExportablePool) {
      static CUmemoryPool pool = make_exportable_pool();
      SUITE_CALL(cuMemAllocFromPoolAsync, &base, bytes, pool, nullptr);
      SUITE_CALL(cuStreamSynchronize, nullptr);
    } else {
      base = map_chunks(whole_chunks(bytes), kind_);
    }
    return reinterpret_cast<std::byte*>(base);  // NOLINT(performance-no-int-to-ptr)
  }

  void release(std::span<std::byte> allocation) override {
    try {
      if (kind_ == Kind::kCudaChunks || kind_ == Kind::kCudaExportable) {
        unmap_chunks(address_of(allocation), whole_chunks(allocation.size()));
      } else {
        SUITE_CALL(cuMemFree, address_of(allocation));
      }
    } catch (const std::runtime_error& error) {
      Where().fail(error.what());
    }
  }

  // No wait comes first: data must be visible as soon as the library reports a completion.
  void read(std::span<std::byte> range, const Access& reader) override {
    std::vector<std::byte> image(range.size());
    SUITE_CALL(cuMemcpyDtoH, image.data(), address_of(range), range.size());
    reader(image);
  }

  void write(std::span<std::byte> range, const Access& writer) override {
    if (range.empty()) {
      return;
    }
    std::vector<std::byte> image(range.size());
    writer(image);
    SUITE_CALL(cuMemcpyHtoD, address_of(range), image.data(), range.size());
    // A copy from pageable memory returns before it has landed.
    SUITE_CALL(cuStreamSynchronize, nullptr);
  }

  void map_chunk(std::byte* base) override { map_new_chunk(address_of({base, 1}), kind_); }
  void unmap_chunk(std::byte* base) override {
    SUITE_CALL(cuMemUnmap, address_of({base, 1}), kChunkBytes);
  }

 private:
  Kind kind_;
};

class PinnedMemory : public Memory {
 public:
  std::byte* allocate(std::size_t bytes) override {
    void* base = nullptr;
    SUITE_CALL(cuMemAllocHost, &base, bytes);
    return static_cast<std::byte*>(base);
  }

  void release(std::span<std::byte> allocation) override {
    if (SUITE_DRIVER(cuMemFreeHost)(allocation.data()) != CUDA_SUCCESS) {
      Where().fail("cuMemFreeHost failed");
    }
  }
};

class RegisteredMemory : public Memory {
 public:
  std::byte* allocate(std::size_t bytes) override {
    void* base = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    SUITE_CALL(cuMemHostRegister, base, bytes, 0);
    return static_cast<std::byte*>(base);
  }

  void release(std::span<std::byte> allocation) override {
    if (SUITE_DRIVER(cuMemHostUnregister)(allocation.data()) != CUDA_SUCCESS) {
      Where().fail("cuMemHostUnregister failed");
    }
    munmap(allocation.data(), allocation.size());
  }
};

}  // namespace

void start_another_cuda_context() {
  // By its versioned name, since the arguments of cuCtxCreate depend on the toolkit.
  using Create = CUresult (*)(CUcontext*, unsigned, CUdevice);
  CUcontext context = nullptr;
  check_cuda(reinterpret_cast<Create>(symbol("cuCtxCreate_v2"))(&context, 0, 0), "cuCtxCreate");
}

std::string start_cuda() {
  CUdevice device = 0;
  try {
    SUITE_CALL(cuInit, 0);
    SUITE_CALL(cuDeviceGet, &device, 0);
  } catch (const std::runtime_error& error) {
    return std::string("needs a GPU: ") + error.what();
  }
  CUcontext context = nullptr;
  SUITE_CALL(cuDevicePrimaryCtxRetain, &context, device);
  SUITE_CALL(cuCtxSetCurrent, context);
  return {};
}

Memory& cuda_memory(Kind kind) {
  static PinnedMemory pinned;
  static CudaMemory plain(Kind::kCuda);
  static CudaMemory managed(Kind::kCudaManaged);
  static CudaMemory pool(Kind::kCudaPool);
  static CudaMemory chunks(Kind::kCudaChunks);
  static CudaMemory exportable(Kind::kCudaExportable);
  static CudaMemory exportable_pool(Kind::kCudaExportablePool);
  static RegisteredMemory registered;
  switch (kind) {
    case Kind::kCudaPinned:
      return pinned;
    case Kind::kCudaManaged:
      return managed;
    case Kind::kCudaPool:
      return pool;
    case Kind::kCudaChunks:
      return chunks;
    case Kind::kCudaExportable:
      return exportable;
    case Kind::kCudaExportablePool:
      return exportable_pool;
    case Kind::kCudaRegistered:
      return registered;
    default:
      return plain;
  }
}

// The driver's copies of pageable memory go through queues that it shares out among the streams.
void copy_aside(std::byte* to, const std::byte* from, std::size_t bytes, bool is_to_gpu) {
  struct Line {
    Line() {
      SUITE_CALL(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
      SUITE_CALL(cuMemAllocHost, &pinned, kChunkBytes);
    }
    CUstream stream = nullptr;
    void* pinned = nullptr;
  };
  thread_local const Line line;
  const auto address = [](const void* place) { return reinterpret_cast<CUdeviceptr>(place); };
  for (std::size_t at = 0; at < bytes; at += kChunkBytes) {
    const std::size_t length = std::min(kChunkBytes, bytes - at);
    if (is_to_gpu) {
      std::memcpy(line.pinned, from + at, length);
    }
    SUITE_CALL(cuMemcpyAsync, address(is_to_gpu ? to + at : line.pinned),
               address(is_to_gpu ? line.pinned : from + at), length, line.stream);
    SUITE_CALL(cuStreamSynchronize, line.stream);
    if (!is_to_gpu) {
      std::memcpy(to + at, line.pinned, length);
    }
  }
}

CudaState cuda_state() {
  if (driver() == nullptr) {
    return CudaState::kAbsent;
  }
  CUcontext context = nullptr;
  const CUresult result = SUITE_DRIVER(cuCtxGetCurrent)(&context);
  if (result != CUDA_SUCCESS) {
    return result == CUDA_ERROR_NOT_INITIALIZED ? CudaState::kNotInitialised : CudaState::kAbsent;
  }
  return context == nullptr ? CudaState::kNoCurrentContext : CudaState::kContextCurrent;
}

}  // namespace suite

#else

namespace suite {

std::string start_cuda() { return "needs a GPU, and a build with CUDA"; }

void start_another_cuda_context() { throw std::logic_error("this build has no CUDA"); }

Memory& cuda_memory(Kind /*kind*/) { throw std::logic_error("this build has no CUDA"); }

void copy_aside(std::byte* /*to*/, const std::byte* /*from*/, std::size_t /*bytes*/,
                bool /*is_to_gpu*/) {
  throw std::logic_error("this build has no CUDA");
}

CudaState cuda_state() { return CudaState::kAbsent; }

}  // namespace suite

#endif
