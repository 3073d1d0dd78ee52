#pragma once

#include <unistd.h>

#include <memory>
#include <span>
#include <string>

#include "core/context.hpp"
#include "memory/gdrcopy/mapping.hpp"
#include "transport/nic.hpp"

namespace wpl {

/// Memory that a user has registered. Thread-safe. Members that are not noexcept throw Error.
class Region {
 public:
  /// Finds the kind of memory itself, so `request.piece` needs no allocation.
  Region(std::shared_ptr<Context> context, RegionRequest request,
         const std::optional<gdrcopy::Pages>& callers_pages = {});

  /// The whole address space.
  explicit Region(std::shared_ptr<Context> context);

  [[nodiscard]] wpl_registration registration() const noexcept {
    return on_nic_ ? on_nic_->kind() : wpl_registration{WPL_REGISTRATION_NONE};
  }

  [[nodiscard]] const char* nic_name() const noexcept {
    return nic_ != nullptr ? nic_->name() : "";
  }

  /// Why no NIC has it, or else empty.
  [[nodiscard]] const std::string& reason() const noexcept { return reason_; }

  [[nodiscard]] const gdrcopy::Mapping& gdrcopy() const noexcept { return gdrcopy_; }

  void prefetch(std::span<std::byte> range) const;

  /// This is a forked child's copy, which must leave the parent's NIC alone.
  [[nodiscard]] bool is_inherited() const noexcept { return process_ != ::getpid(); }

 private:
  [[nodiscard]] Allocation check(const RegionRequest& request) const;
  void find_nic();

  const std::shared_ptr<Context> context_;
  const pid_t process_ = ::getpid();
  const std::uintptr_t start_ = 0;
  const std::uint64_t bytes_ = SIZE_MAX;
  Nic* nic_ = nullptr;
  std::unique_ptr<NicRegion> on_nic_;
  std::string reason_;
  gdrcopy::Mapping gdrcopy_;
};

}  // namespace wpl
