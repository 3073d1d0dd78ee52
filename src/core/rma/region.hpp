#pragma once

#include <unistd.h>

#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>

#include "accel/gdrcopy/mapping.hpp"
#include "core/context.hpp"
#include "core/rma/exported_region.hpp"
#include "transport/nic.hpp"

namespace wpl {

/// Memory that a user has registered. Thread-safe. Members that are not noexcept throw Error.
class Region {
 public:
  /// Registers the caller's memory. It fills in `request.piece.allocation` itself.
  Region(std::shared_ptr<Context> context, RegionRequest request,
         const std::optional<gdrcopy::Pages>& callers_pages = {});

  /// Allocates memory that peers can map, and registers it.
  Region(std::shared_ptr<Context> context, std::uint64_t bytes, bool on_gpu);

  /// Registers the whole address space, for on-demand paging.
  explicit Region(std::shared_ptr<Context> context);

  ~Region();

  /// Shuts the peers out without waiting for their GPUs. Only the destructor may follow.
  void abandon() noexcept;

  [[nodiscard]] Context& context() const noexcept { return *context_; }
  [[nodiscard]] std::byte* data() const noexcept { return piece_.data; }

  /// Returns the region as peers see it, which the first call makes.
  [[nodiscard]] std::shared_ptr<ExportedRegion> expose();

  [[nodiscard]] wpl_registration registration() const noexcept {
    return on_nic_ ? on_nic_->kind() : wpl_registration{WPL_REGISTRATION_NONE};
  }

  [[nodiscard]] const char* nic_name() const noexcept {
    return nic_ != nullptr ? nic_->name() : "";
  }

  /// Why no NIC has registered the region, or else empty.
  [[nodiscard]] const std::string& reason() const noexcept { return reason_; }

  [[nodiscard]] const gdrcopy::Mapping& gdrcopy() const noexcept { return gdrcopy_; }

  void prefetch(std::span<std::byte> range) const;

  /// Whether this is a forked child's copy, which must leave the parent's NIC alone.
  [[nodiscard]] bool is_inherited() const noexcept { return process_ != ::getpid(); }

 private:
  struct OwnGpuMemory {
    OwnGpuMemory(Accelerator& gpus, std::uint64_t bytes)
        : accelerator(gpus), allocation(gpus.allocate_shareable(gpus.current_device(), bytes, 0)) {}
    OwnGpuMemory(const OwnGpuMemory&) = delete;
    OwnGpuMemory& operator=(const OwnGpuMemory&) = delete;
    ~OwnGpuMemory() { accelerator.free_shareable(allocation); }

    Accelerator& accelerator;
    const Allocation allocation;
  };

  [[nodiscard]] Allocation check(const RegionRequest& request) const;
  void find_nic();
  void register_memory(const RegionRequest& request,
                       const std::optional<gdrcopy::Pages>& callers_pages);

  const std::shared_ptr<Context> context_;
  const pid_t process_ = ::getpid();
  Piece piece_{nullptr, SIZE_MAX, 0, {}};
  bool read_only_ = false;
  std::optional<SharedPages> own_pages_;
  std::optional<OwnGpuMemory> own_gpu_memory_;
  Nic* nic_ = nullptr;
  std::unique_ptr<NicRegion> on_nic_;
  std::string reason_;
  gdrcopy::Mapping gdrcopy_;
  std::mutex exported_region_mutex_;
  std::shared_ptr<ExportedRegion> exported_region_;
};

}  // namespace wpl
