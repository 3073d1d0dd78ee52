// Letting other Python threads run, and signal handlers in this one.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

namespace binding {

namespace nb = nanobind;

class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      // Python is exiting, and ends a daemon thread by unwinding it, which would abort the process.
      for (;;) {
        ::pause();
      }
    }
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
inline void nap() {
  constexpr useconds_t kNapUs = 500;
  without_gil([] { ::usleep(kNapUs); });
}

/// Runs Python's handlers, which may do anything, and throws what they raise.
inline void handle_signals() {
  if (PyErr_CheckSignals() != 0) {
    throw nb::python_error();
  }
}

}  // namespace binding
