#pragma once

#include <map>
#include <optional>

#include "accel/accelerator.hpp"
#include "accel/cuda/copy_engine.hpp"
#include "accel/cuda/pinned_memory.hpp"

namespace wpl::cuda {

struct StreamKernels;

struct PointerAttributes {
  CUcontext context = nullptr;  ///< Null for pools and virtual memory ranges.
  int ordinal = 0;
  CUdeviceptr base = 0;
  std::size_t bytes = 0;
  unsigned long long id = 0;  // NOLINT(google-runtime-int): the driver's type.
  unsigned managed = 0;
  unsigned legacy_ipc = 0;
  unsigned synchronous = 0;
  CUmemoryPool pool = nullptr;
  std::uint64_t handle_types = 0;

  [[nodiscard]] Allocation::Kind kind() const noexcept {
    if (managed != 0) {
      return Allocation::Kind::kManaged;
    }
    if (pool != nullptr) {
      return handle_types != 0 ? Allocation::Kind::kExportablePool : Allocation::Kind::kPool;
    }
    return context != nullptr ? Allocation::Kind::kPlain : Allocation::Kind::kChunks;
  }
};

/// The CUDA backend. A Device is an index into its table of CUDA contexts. The table only grows:
/// device_of() fills an entry under `mutex_` and then publishes `count_`, so look-ups take no lock.
class CudaAccelerator final : public Accelerator {
 public:
  bool locate(const void* address, Allocation& found) override {
    return find(address, found, true);
  }
  bool peek(const void* address, Allocation& found) override { return find(address, found, false); }
  bool is_live(const Allocation& allocation) noexcept override;
  std::vector<Chunk> list_chunks(Device device, std::span<const std::byte> range) override;
  Pinned find_pinned(std::span<std::byte> range, Device preferred) override;
  std::byte* allocate_pinned(Device device, std::size_t bytes) override;
  std::byte* map_pinned(Device device, const Fd& shared, std::size_t bytes) override;
  void free_pinned(Device device, std::byte* memory) noexcept override;
  Allocation allocate_shareable(Device device, std::size_t bytes, std::uint32_t filling) override;
  void free_shareable(const Allocation& allocation) noexcept override;

  ShareHandle share(const Allocation& allocation) override;
  std::byte* open(Device device, const ShareHandle& handle, std::uint64_t bytes) override;
  void close(Device device, std::byte* base) noexcept override;
  Fd export_chunk(Device device, const Chunk& chunk) override;
  std::byte* open_chunks(Device device, std::span<const Fd> chunks,
                         std::span<const std::uint64_t> sizes) override;
  void close_chunks(Device device, std::span<std::byte> range) noexcept override;
  bool reaches(Device device, Device other) override;
  void grant_access(Device device, const Allocation& allocation,
                    std::span<const std::byte> range) override;
  GpuId identify(Device device) override;
  bool has_atomics(Device device, const GpuId& other) override;

  void check_nic_access(Device device, const std::byte* address) override;
  Fd export_dma_buf(Device device, std::span<std::byte> pages) override;
  bool needs_flush(Device device) const noexcept override;
  void flush_nic_writes(Device device) override;
  std::byte* map_io(Device device, std::span<std::byte> pages) override;
  void unmap_io(Device device, std::byte* pages) noexcept override;

  Device current_device() override;
  std::string current_bus_id() override;
  std::unique_ptr<CopyEngine> make_copy_engine(Device device) override;
  std::unique_ptr<Launcher> make_launcher(Device device) override;
  bool is_time_sliced(Device device) override;
  int ordinal(Device device) override { return entry(device).ordinal; }

 private:
  /// Each reset of a GPU makes a new context. No real process has this many over its life.
  static constexpr int kMostContexts = 1024;

  struct ContextEntry {
    GpuContext context;
    CUdevice device = 0;
    int ordinal = 0;
    std::atomic<bool> primary{false};
    std::optional<CopyKernels> kernels;
    std::shared_ptr<StreamKernels> stream_kernels;
    std::shared_ptr<SharingProbe> sharing;
  };

  [[nodiscard]] const ContextEntry& entry(Device device) const noexcept {
    return contexts_[static_cast<std::size_t>(device)];
  }
  [[nodiscard]] const GpuContext& context(Device device) const noexcept {
    return entry(device).context;
  }

  /// Returns kHost if the context has no entry. Memory of no context uses its GPU's primary one.
  [[nodiscard]] Device try_find(const PointerAttributes& info) const noexcept;
  [[nodiscard]] Device device_of(PointerAttributes info);

  /// Reuses the probe of a context that was reset, or its successor would seem to share the GPU.
  [[nodiscard]] std::shared_ptr<SharingProbe> sharing_probe_for(CUcontext handle,
                                                                CUdevice gpu) const;

  bool find(const void* address, Allocation& found, bool makes_synchronous);
  [[nodiscard]] PointerAttributes query(CUdeviceptr pointer) const;
  void grant_chunk_access(Device device, Device owner, std::span<const std::byte> range);

  /// Returns the CUmemorytype, or 0 for pageable memory and before CUDA has been initialised.
  [[nodiscard]] unsigned memory_type(CUdeviceptr pointer) const noexcept;

  /// The address at which `device`'s kernels can read and write that memory, or null.
  [[nodiscard]] std::byte* writable_alias(Device device, const std::byte* address) const noexcept;

  /// Returns 0 for an attribute that the driver does not know.
  [[nodiscard]] int attribute(Device device, CUdevice_attribute which) const noexcept;

  Driver driver_;
  std::mutex mutex_;
  std::array<ContextEntry, kMostContexts> contexts_;
  std::atomic<int> count_{0};
  [[nodiscard]] std::byte* keep_pinned(std::unique_ptr<PinnedMemory> made);

  std::mutex pinned_mutex_;
  std::map<std::byte*, std::unique_ptr<PinnedMemory>> pinned_;
};

/// Makes the process's one accelerator, which is never destroyed: comms in static objects may
/// outlive any static of ours. Throws Error, as why_no_accelerator() describes.
[[nodiscard]] Accelerator* load_accelerator();

}  // namespace wpl::cuda
