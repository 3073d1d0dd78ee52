// Reads a DLPack capsule without consuming it, so that the capsule goes on owning the tensor.
#include <nanobind/ndarray.h>

#include "errors.hpp"
#include "module.hpp"

namespace binding {
namespace {

/// The start of DLPack's DLManagedTensorVersioned.
struct VersionedTensor {
  std::uint32_t major;
  std::uint32_t minor;
  void* manager;
  void* deleter;
  std::uint64_t flags;
  nb::dlpack::dltensor tensor;
};

constexpr std::uint64_t kReadOnlyFlag = 1;
constexpr std::uint64_t kCopiedFlag = 2;

nb::object to_list(const std::int64_t* values, int count) {
  if (values == nullptr && count != 0) {
    return nb::none();
  }
  nb::list list;
  for (int i = 0; i < count; ++i) {
    list.append(values[i]);
  }
  return list;
}

nb::tuple describe_tensor(const nb::dlpack::dltensor& tensor, bool is_read_only) {
  return nb::make_tuple(reinterpret_cast<std::uintptr_t>(tensor.data) + tensor.byte_offset,
                        to_list(tensor.shape, tensor.ndim), to_list(tensor.strides, tensor.ndim),
                        tensor.dtype.code, tensor.dtype.bits, tensor.dtype.lanes, is_read_only);
}

nb::tuple read_dlpack(nb::handle capsule) {
  const auto open = [&](const char* name) {
    return PyCapsule_IsValid(capsule.ptr(), name) != 0 ? PyCapsule_GetPointer(capsule.ptr(), name)
                                                       : nullptr;
  };
  if (const auto* const plain = static_cast<nb::dlpack::dltensor*>(open("dltensor"))) {
    return describe_tensor(*plain, false);
  }
  const auto* const versioned = static_cast<VersionedTensor*>(open("dltensor_versioned"));
  if (versioned == nullptr || versioned->major != 1) {
    refuse("__dlpack__ did not return an unused capsule of DLPack 0 or 1");
  }
  // What was written to a copy would never be seen.
  return describe_tensor(versioned->tensor,
                         (versioned->flags & (kReadOnlyFlag | kCopiedFlag)) != 0);
}

}  // namespace

void bind_dlpack(nb::module_& module) { module.def("_read_dlpack", read_dlpack, "capsule"_a); }

}  // namespace binding
