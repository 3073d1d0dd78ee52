#pragma once

#include <span>
#include <vector>

#include "memory/allocation.hpp"
#include "sys/fd.hpp"

namespace wpl {

/// A physical allocation that is mapped into reserved addresses (CUDA's virtual memory management).
/// The application may unmap it, and map another in its place.
struct Chunk {
  [[nodiscard]] std::byte* end() const noexcept { return base + bytes; }

  std::byte* base = nullptr;
  std::uint64_t bytes = 0;
  std::uint64_t id = 0;  ///< Never reused within a process.
  bool writable = false;
  bool exportable = false;
};

struct Pinned {
  Device device = kHost;  ///< kHost if no GPU can write it.
  std::byte* data = nullptr;
};

class DeviceMemory {
 public:
  virtual ~DeviceMemory() = default;

  /// Finds the GPU allocation that holds `address`. Returns false for memory that the CPU may
  /// touch, and for unknown addresses. It also clears Allocation::has_async_memops, for which it
  /// may wait for a copy of the application's.
  [[nodiscard]] virtual bool locate(const void* address, Allocation& found) = 0;

  /// As locate(), but leaves `has_async_memops` alone, which suits memory used in stream order.
  [[nodiscard]] virtual bool peek(const void* address, Allocation& found) {
    return locate(address, found);
  }

  /// True if an allocation that was located earlier has not been freed. This is cheaper than
  /// locate(), but false only means that the caller must locate the address again.
  [[nodiscard]] virtual bool is_live(const Allocation& /*allocation*/) noexcept { return false; }

  /// Lists the chunks under a range, up to the first address that `device` cannot read.
  [[nodiscard]] virtual std::vector<Chunk> list_chunks(Device device,
                                                       std::span<const std::byte> range) = 0;

  /// Finds a GPU that can write all of a range of host memory in place, trying `preferred` first.
  /// If that is kHost, it tries the calling thread's GPU first.
  [[nodiscard]] virtual Pinned find_pinned(std::span<std::byte> range, Device preferred) = 0;

  /// Allocates host memory that `device` can read and write. The CPU can still use it after the
  /// application has reset the GPU.
  [[nodiscard]] virtual std::byte* allocate_pinned(Device device, std::size_t bytes) = 0;

  /// As allocate_pinned(), but the pages are those of `shared`, from create_shared_memory().
  [[nodiscard]] virtual std::byte* map_pinned(Device device, const Fd& shared,
                                              std::size_t bytes) = 0;
  virtual void free_pinned(Device device, std::byte* memory) noexcept = 0;

  /// Allocates GPU memory that other processes can map without seeing any other allocation. Every
  /// four bytes of it hold `filling`.
  [[nodiscard]] virtual Allocation allocate_shareable(Device device, std::size_t bytes,
                                                      std::uint32_t filling) = 0;
  virtual void free_shareable(const Allocation& allocation) noexcept = 0;
};

/// The deleter of a std::unique_ptr that owns memory from allocate_pinned().
struct PinnedDeleter {
  void operator()(void* data) const noexcept {
    memory.free_pinned(device, static_cast<std::byte*>(data));
  }

  DeviceMemory& memory;
  Device device;
};

/// Owns zeroed memory from allocate_shareable().
class ShareableMemory {
 public:
  ShareableMemory(DeviceMemory& memory, Device device, std::size_t bytes)
      : allocation(memory.allocate_shareable(device, bytes, 0)), memory_(memory) {}
  ShareableMemory(const ShareableMemory&) = delete;
  ShareableMemory& operator=(const ShareableMemory&) = delete;
  ~ShareableMemory() { memory_.free_shareable(allocation); }

  const Allocation allocation;

 private:
  DeviceMemory& memory_;
};

}  // namespace wpl
