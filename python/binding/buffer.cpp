#include "buffer.hpp"

#include <array>
#include <bit>
#include <string_view>

#include "errors.hpp"

namespace binding {
namespace {

/// By wpl_type.
constexpr std::array<std::string_view, WPL_TYPE_COMPLEX128 + 1> kTypeNames{
    "",        "int8",          "uint8",       "int32",     "uint32",
    "int64",   "uint64",        "float16",     "bfloat16",  "float32",
    "float64", "float8_e4m3fn", "float8_e5m2", "complex64", "complex128"};

[[noreturn]] void refuse_buffer(const char* name, const char* why) {
  refuse(std::string("`") + name + "` " + why);
}

/// The format is that of the module struct, with the names of fields between colons.
bool holds_objects(const char* format) {
  for (bool is_name = false; format != nullptr && *format != '\0'; ++format) {
    is_name ^= *format == ':';
    if (*format == 'O' && !is_name) {
      return true;
    }
  }
  return false;
}

/// Returns a view's format, less a prefix that only says that the byte order is this machine's.
std::string_view format_of(const Py_buffer& view) {
  constexpr std::string_view kNative =
      std::endian::native == std::endian::little ? "@=<^" : "@=>!^";
  const std::string_view format = view.format != nullptr ? view.format : "B";
  return format.substr(std::min(format.find_first_not_of(kNative), format.size()));
}

/// The formats that have no wpl_type, and NumPy's names for them.
constexpr std::array<std::pair<std::string_view, const char*>, 4> kOtherFormats{{
    {"?", "bool"},
    {"c", "|S1"},
    {"h", "int16"},
    {"H", "uint16"},
}};

wpl_type type_of_format(std::string_view format, std::size_t bytes) {
  const auto is_one_of = [&](std::string_view codes) {
    return format.size() == 1 && codes.find(format[0]) != std::string_view::npos;
  };
  if (is_one_of("efd")) {
    return bytes == 2 ? WPL_TYPE_FLOAT16 : bytes == 4 ? WPL_TYPE_FLOAT32 : WPL_TYPE_FLOAT64;
  }
  if (is_one_of("bilqn")) {
    return bytes == 1 ? WPL_TYPE_INT8 : bytes == 4 ? WPL_TYPE_INT32 : WPL_TYPE_INT64;
  }
  if (is_one_of("BILQN")) {
    return bytes == 1 ? WPL_TYPE_UINT8 : bytes == 4 ? WPL_TYPE_UINT32 : WPL_TYPE_UINT64;
  }
  if (format == "Zf" || format == "Zd") {
    return bytes == 8 ? WPL_TYPE_COMPLEX64 : WPL_TYPE_COMPLEX128;
  }
  return WPL_TYPE_BYTE;
}

/// Importing a module takes a microsecond even when it is loaded.
nb::handle describer() {
  static nb::handle function;
  if (!function.is_valid()) {
    function = import_from("warpline._arrays", "describe").release();
  }
  return function;
}

}  // namespace

void Buffer::acquire(nb::handle object, const char* name, Access access, const Stream& stream) {
  if (!try_buffer_protocol(object, name)) {
    describe_array(object, name, stream);
  }
  if (access == Access::kWrite && is_read_only_) [[unlikely]] {
    refuse_buffer(name, "is read-only, and this operation writes to it");
  }
}

bool Buffer::try_buffer_protocol(nb::handle object, const char* name) {
  if (PyObject_CheckBuffer(object.ptr()) == 0) {
    return false;
  }
  if (PyObject_GetBuffer(object.ptr(), &view_, PyBUF_FULL_RO) != 0) {
    // It may be on a GPU, or have elements for which there is no format.
    const nb::python_error failure;
    if (nb::hasattr(object.type(), "__dlpack__") ||
        nb::hasattr(object.type(), "__cuda_array_interface__")) {
      return false;
    }
    refuse(std::string("`") + name + "` gives no buffer: " + nb::str(failure.value()).c_str());
  }
  has_view_ = true;
  const bool is_plain_row = view_.ndim == 1 && view_.suboffsets == nullptr &&
                            (view_.strides == nullptr || view_.strides[0] == view_.itemsize);
  if (!is_plain_row && PyBuffer_IsContiguous(&view_, 'C') == 0) [[unlikely]] {
    refuse_buffer(name, "is not contiguous in C order; pass a contiguous copy");
  }
  if (holds_objects(view_.format)) [[unlikely]] {
    refuse_buffer(name, "holds Python objects, which mean nothing to another process");
  }
  data_ = view_.buf;
  bytes_ = static_cast<std::size_t>(view_.len);
  element_bytes_ = static_cast<std::size_t>(view_.itemsize);
  is_read_only_ = view_.readonly != 0;
  return true;
}

void Buffer::describe_array(nb::handle object, const char* name, const Stream& stream) {
  memory_ = call_python(describer(), object, name, stream ? stream->python : nb::none());
  data_ = reinterpret_cast<void*>(to_unsigned(memory_[0], "address"));
  bytes_ = to_unsigned(memory_[1], "nbytes");
  element_bytes_ = to_unsigned(memory_[2], "itemsize");
  is_read_only_ = nb::cast<bool>(memory_[4]);
  is_on_gpu_ = nb::cast<bool>(memory_[5]);
  owns_array_ = !memory_[6].is_none();
}

void Buffer::release() noexcept {
  if (std::exchange(has_view_, false)) {
    PyBuffer_Release(&view_);
  }
  owns_array_ = false;
  memory_.reset();
}

wpl_type Buffer::type() const {
  if (has_view_) {
    return type_of_format(format_of(view_), element_bytes_);
  }
  const auto* const found = std::find(kTypeNames.begin(), kTypeNames.end(), type_name());
  return static_cast<wpl_type>(found != kTypeNames.end() ? found - kTypeNames.begin() : 0);
}

std::string Buffer::type_name() const {
  if (!has_view_) {
    return nb::str(nb::object(memory_[3])).c_str();
  }
  if (const wpl_type known = type(); known != WPL_TYPE_BYTE) {
    return std::string(kTypeNames[known]);
  }
  for (const auto& [format, name] : kOtherFormats) {
    if (format == format_of(view_)) {
      return name;
    }
  }
  const nb::handle owner = view_.obj != nullptr ? view_.obj : Py_None;
  return nb::str(call_package("warpline._dtypes", "name_in", owner, view_.format)).c_str();
}

}  // namespace binding
