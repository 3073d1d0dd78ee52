// Arguments are taken as plain objects and converted here, so that an error names the one at fault.
#pragma once

#include <climits>
#include <cstdint>
#include <string>
#include <vector>

#include "gil.hpp"

namespace binding {

using namespace nb::literals;

inline bool accepts_anything(PyObject* /*object*/) { return true; }

/// Any object, which signatures show as `shown`.
#define WPL_ARGUMENT(Name, shown)                            \
  class Name : public nb::object {                           \
    NB_OBJECT_DEFAULT(Name, object, shown, accepts_anything) \
  }

WPL_ARGUMENT(IntArg, "int");
WPL_ARGUMENT(TextArg, "str");
WPL_ARGUMENT(SecondsArg, "float");
WPL_ARGUMENT(BufferArg, "Buffer");
WPL_ARGUMENT(StreamArg, "Stream");
WPL_ARGUMENT(FactorArg, "float | Buffer");
WPL_ARGUMENT(IntsArg, "Iterable[int]");

#undef WPL_ARGUMENT

std::string repr_of(nb::handle value);

[[noreturn]] void refuse_type(const char* name, const char* expected, nb::handle value);

/// The usual case of a rank or a tag. For anything else it gives -1.
inline int as_small_count(nb::handle value) {
  int overflow = 0;
  const auto number =
      PyLong_CheckExact(value.ptr()) ? PyLong_AsLongAndOverflow(value.ptr(), &overflow) : -1;
  return number >= 0 && number <= INT_MAX ? static_cast<int>(number) : -1;
}

int to_int_slowly(nb::handle value, const char* name);

inline int to_int(nb::handle value, const char* name) {
  const int count = as_small_count(value);
  return count >= 0 ? count : to_int_slowly(value, name);
}

std::uint64_t to_unsigned(nb::handle value, const char* name);

/// Returns 0 for None, which stands for WARPLINE_MAX_SMS.
std::uint32_t to_max_sms(nb::handle value);

/// For what is added to a 64-bit word, which wraps around: a negative number subtracts.
std::uint64_t to_addend(nb::handle value, const char* name);

/// From any iterable of integers, or an array of them.
std::vector<std::uint64_t> to_unsigned_list(nb::handle values, const char* name);

/// The same, but it refuses booleans, which are a mask and not the indices 0 and 1.
std::vector<std::uint64_t> to_index_list(nb::handle values, const char* name);

constexpr int kAnyTag = -1;
std::uint64_t to_tag_slowly(nb::handle value, bool may_be_any);

inline std::uint64_t to_tag(nb::handle value, bool may_be_any) {
  const int count = as_small_count(value);
  return count >= 0 ? static_cast<std::uint64_t>(count) : to_tag_slowly(value, may_be_any);
}

/// The position of `value` among `choices`.
std::uint32_t to_choice(nb::handle value, const char* name,
                        std::initializer_list<const char*> choices);

}  // namespace binding
