#pragma once

#include <cstddef>

#include "sys/fd.hpp"
#include "sys/pages.hpp"

namespace wpl {

/// Zeroed anonymous memory that can be passed to another process and never changes size. Pages
/// take space only once they are touched.
[[nodiscard]] Fd create_shared_memory(std::size_t bytes);

class SharedMapping {
 public:
  SharedMapping() = default;

  /// Refuses memory of another size, or that could shrink and so raise SIGBUS.
  SharedMapping(const Fd& memory, std::size_t bytes);

  [[nodiscard]] std::byte* data() const noexcept { return data_.get(); }
  [[nodiscard]] Pages release() && noexcept { return std::move(data_); }

 private:
  Pages data_;
};

}  // namespace wpl
