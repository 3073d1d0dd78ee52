// Letting other Python threads run, and signal handlers in this one.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

namespace binding {

namespace nb = nanobind;

/// For a call of Python's C interface that may take the GIL. While Python exits, it ends a daemon
/// thread there by unwinding it, which would abort the process. The thread sleeps for good instead.
template <class Call>
[[gnu::noinline]] void or_stay_behind(Call call) {
  struct Guard {
    ~Guard() {
      while (!has_returned) {
        ::pause();
      }
    }
    bool has_returned = false;
  } guard;
  call();
  guard.has_returned = true;
}

/// Calls a function that is written in Python.
template <class... Arguments>
nb::object call_python(nb::handle function, const Arguments&... arguments) {
  const nb::tuple all = nb::make_tuple(arguments...);
  PyObject* result = nullptr;
  or_stay_behind([&] { result = PyObject_CallObject(function.ptr(), all.ptr()); });
  if (result == nullptr) {
    throw nb::python_error();
  }
  return nb::steal(result);
}

inline nb::object import_from(const char* module, const char* name) {
  PyObject* imported = nullptr;
  or_stay_behind([&] { imported = PyImport_ImportModule(module); });
  if (imported == nullptr) {
    throw nb::python_error();
  }
  return nb::getattr(nb::steal(imported), name);
}

template <class... Arguments>
nb::object call_package(const char* module, const char* function, const Arguments&... arguments) {
  return call_python(import_from(module, function), arguments...);
}

class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() {
    or_stay_behind([&] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_;
};

template <class Call>
auto without_gil(Call call) {
  const WithoutGil released;
  return call();
}

/// While another thread finishes with something.
constexpr useconds_t kNapUs = 500;

inline void nap() {
  without_gil([] { ::usleep(kNapUs); });
}

/// Runs Python's handlers, which may do anything, and throws what they raise.
inline void handle_signals() {
  if (PyErr_CheckSignals() != 0) {
    throw nb::python_error();
  }
}

}  // namespace binding
