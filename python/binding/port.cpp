// The port, through which streams reach a comm.
#include "module.hpp"

namespace binding {

wpl_stream handle_of_stream(nb::handle stream) {
  static nb::handle function;  // Importing a module takes a microsecond even when it is loaded.
  if (!function.is_valid()) {
    function = import_from("warpline._streams", "handle_of").release();
  }
  return reinterpret_cast<wpl_stream>(to_unsigned(call_python(function, stream), "stream"));
}

nb::object Comm::open_port(wpl_stream stream, const void* gpu_memory) {
  require_open();
  if (!port_.is_valid()) {
    const auto open = [this] { check(call([&] { return wpl_port_open(handle_); })); };
    const nb::object made = call_package("warpline._streams", "Port", nb::cpp_function(open),
                                         reinterpret_cast<std::uintptr_t>(stream),
                                         reinterpret_cast<std::uintptr_t>(gpu_memory));
    require_open();
    port_ = port_.is_valid() ? port_ : made;  // Another thread may have been quicker.
  }
  return port_;
}

StreamCall Comm::begin_on(nb::handle stream, wpl_stream handle) {
  static const nb::handle name = PyUnicode_InternFromString("begin");
  return {handle, call_python(nb::getattr(open_port(handle), name), stream,
                              reinterpret_cast<std::uintptr_t>(handle))};
}

void Comm::check_enqueued(wpl_status status) {
  if (status >= 0) [[likely]] {
    return;
  }
  std::string text = wpl_last_error();
  // Asking wpl_port_status() would count as reading the failure, and let the next call through.
  if (text.find("an earlier failure on the GPU") != std::string::npos) {
    has_raised_port_failure_ = true;
    text += "; calls with `stream=` raise this until check_port() has";
  }
  fail(status, text);
}

void Comm::hold(std::unique_ptr<Operation> operation, const StreamCall& stream, Enqueued how) {
  if (how == Enqueued::kByItsCall && !operation->owns_anything()) {
    return;
  }
  static const nb::handle name = PyUnicode_InternFromString("hold");
  const bool owns_anything = operation->owns_anything();
  const nb::capsule held(operation.release(),
                         [](void* gone) noexcept { delete static_cast<Operation*>(gone); });
  try {
    if (how == Enqueued::kInBatch) {
      call_python(nb::getattr(stream.python, "hold_after_batch"), held, owns_anything);
    } else {
      call_python(nb::getattr(stream.python, name), held);
    }
  } catch (...) {
    hold_until_closed(nb::make_tuple(held, stream.python));
    throw;
  }
}

void Comm::check_port() {
  if (port_.is_valid()) {
    call_python(nb::getattr(port_, "release_passed"));
  }
  has_raised_port_failure_ = false;
  check(call([&] { return wpl_port_status(handle_, WPL_PORT_CLEAR); }));
}

void Comm::synchronize_port() {
  call_aside([&] {
    wpl_port_status(handle_, WPL_PORT_SYNCHRONIZE);  // The failure stays for check_port.
    return WPL_OK;
  });
  check_port();
}

void Comm::forget_raised_port_failure() {
  if (std::exchange(has_raised_port_failure_, false) && is_open()) {
    call([&] { return wpl_port_status(handle_, WPL_PORT_CLEAR); });
  }
}

void bind_port(CommClass& comm) {
  comm.def(
          "open_port", [](Comm& self) { self.open_port(); },
          "Prepares for operations with `stream`, on the current GPU of PyTorch, CuPy or JAX. The "
          "first of them does so otherwise. Call it before capturing a graph.")
      .def("check_port", &Comm::check_port,
           "Raises the first failure of an operation on a stream, and clears it. Until then each "
           "call with `stream` raises it, and so does close(). It does not wait.")
      .def("synchronize_port", &Comm::synchronize_port,
           "Waits for all the GPU's work, and then does as check_port().");
}

}  // namespace binding
