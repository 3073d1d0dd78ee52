#pragma once

#include "buffer.hpp"

namespace binding {

/// Registered memory. It has no close(), since arrays may be views of it.
class Region {
 public:
  explicit Region(const BufferArg& buf);
  Region(std::size_t bytes, bool is_on_gpu);
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region();

  [[nodiscard]] wpl_region* handle() const { return handle_; }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

  [[nodiscard]] int get_buffer(PyObject* self, Py_buffer* view, int flags) const;
  [[nodiscard]] nb::dict cuda_array_interface() const;

 private:
  Buffer registered_;
  wpl_region* handle_ = nullptr;
  void* data_ = nullptr;
  std::size_t bytes_ = 0;
  bool is_on_gpu_ = false;
};

}  // namespace binding
