#pragma once

#include <warpline/warpline.h>

#include <memory>
#include <vector>

namespace binding {

/// It never changes, so copies share the lists that `described` points into.
struct Layout {
  /// Of all its pieces. The library must have accepted it.
  [[nodiscard]] std::uint64_t bytes() const;

  wpl_layout described{.struct_bytes = sizeof(wpl_layout)};
  std::shared_ptr<const std::vector<std::uint64_t>> pages;
  std::shared_ptr<const std::vector<wpl_extent>> extents;
};

}  // namespace binding
