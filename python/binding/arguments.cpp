#include "arguments.hpp"

#include "errors.hpp"

namespace binding {
namespace {

nb::object to_integer(nb::handle value, const char* name) {
  nb::object integer = nb::steal(PyNumber_Index(value.ptr()));
  if (!integer.is_valid()) {
    PyErr_Clear();
    refuse_type(name, "an integer", value);
  }
  return integer;
}

[[noreturn]] void refuse_value(const char* name, nb::handle value, const std::string& why) {
  refuse(std::string("`") + name + "` is " + repr_of(value) + ", " + why);
}

/// Turns an array into lists and numbers of Python's own, and leaves anything else as it is.
nb::object without_arrays(nb::handle value) {
  return !PyLong_Check(value.ptr()) && nb::hasattr(value, "tolist") ? value.attr("tolist")()
                                                                    : nb::borrow(value);
}

std::uint64_t to_index(nb::handle value, const char* name) {
  if (PyBool_Check(without_arrays(value).ptr())) {
    refuse_type(name, "an integer (for a mask, pass the indices of its true entries)", Py_True);
  }
  return to_unsigned(value, name);
}

std::vector<std::uint64_t> to_list_with(std::uint64_t (*convert)(nb::handle, const char*),
                                        nb::handle values, const char* name) {
  // Iterating over an array would make an object, or a trip to the GPU, for each element.
  const nb::object list = without_arrays(values);
  if (!nb::isinstance<nb::iterable>(list)) {
    refuse_type(name, "a sequence of integers", list);
  }
  const std::string entry = std::string(name) + "[i]";
  std::vector<std::uint64_t> numbers;
  for (const nb::handle value : list) {
    numbers.push_back(convert(value, entry.c_str()));
  }
  return numbers;
}

}  // namespace

std::string repr_of(nb::handle value) { return nb::repr(value).c_str(); }

void refuse_type(const char* name, const char* expected, nb::handle value) {
  PyErr_Format(PyExc_TypeError, "`%s` must be %s, not %s", name, expected,
               Py_TYPE(value.ptr())->tp_name);
  throw nb::python_error();
}

int to_int_slowly(nb::handle value, const char* name) {
  int overflow = 0;
  const auto number = PyLong_AsLongAndOverflow(to_integer(value, name).ptr(), &overflow);
  if (overflow != 0 || number < INT_MIN || number > INT_MAX) [[unlikely]] {
    refuse_value(name, value, "which does not fit in 32 bits");
  }
  return static_cast<int>(number);
}

std::uint64_t to_unsigned(nb::handle value, const char* name) {
  const std::uint64_t number = PyLong_AsUnsignedLongLong(to_integer(value, name).ptr());
  if (number == UINT64_MAX && PyErr_Occurred() != nullptr) [[unlikely]] {
    PyErr_Clear();
    refuse_value(name, value, "but must be from 0 to 2**64 - 1");
  }
  return number;
}

std::uint32_t to_max_sms(nb::handle value) {
  if (value.is_none()) {
    return 0;
  }
  const int sms = to_int(value, "max_sms");
  if (sms < 1) {
    refuse_value("max_sms", value, "but must be at least 1, or None");
  }
  return static_cast<std::uint32_t>(sms);
}

std::uint64_t to_addend(nb::handle value, const char* name) {
  int overflow = 0;
  const auto number = PyLong_AsLongLongAndOverflow(to_integer(value, name).ptr(), &overflow);
  if (overflow < 0) {
    refuse_value(name, value, "but must be from -2**63 to 2**64 - 1");
  }
  return overflow == 0 ? static_cast<std::uint64_t>(number) : to_unsigned(value, name);
}

std::vector<std::uint64_t> to_unsigned_list(nb::handle values, const char* name) {
  return to_list_with(to_unsigned, values, name);
}

std::vector<std::uint64_t> to_index_list(nb::handle values, const char* name) {
  return to_list_with(to_index, values, name);
}

std::uint64_t to_tag_slowly(nb::handle value, bool may_be_any) {
  int overflow = 0;
  const auto number = PyLong_AsLongLongAndOverflow(to_integer(value, "tag").ptr(), &overflow);
  if (number >= 0) {
    return static_cast<std::uint64_t>(number);
  }
  if (overflow == 0 && number == kAnyTag) {
    if (!may_be_any) {
      refuse("the tag is ANY_TAG, which only a receive may use");
    }
    return WPL_ANY_TAG;
  }
  const std::uint64_t tag = PyLong_AsUnsignedLongLong(to_integer(value, "tag").ptr());
  if (tag == WPL_ANY_TAG) {
    PyErr_Clear();
    refuse_value("tag", value, "but must be from 0 to 2**64 - 2");
  }
  return tag;
}

std::uint32_t to_choice(nb::handle value, const char* name,
                        std::initializer_list<const char*> choices) {
  std::uint32_t position = 0;
  for (const char* choice : choices) {
    if (PyUnicode_Check(value.ptr()) &&
        PyUnicode_CompareWithASCIIString(value.ptr(), choice) == 0) {
      return position;
    }
    ++position;
  }
  std::string why = "which is none of";
  for (const char* choice : choices) {
    why.append(choice == *choices.begin() ? " '" : ", '").append(choice).append("'");
  }
  refuse_value(name, value, why);
}

}  // namespace binding
