// The port, through which streams reach a comm.
#include "module.hpp"

namespace binding {
namespace {

void open_port(Comm& comm) {
  check(comm.call([&] { return wpl_port_open(comm.handle()); }));
}

void check_port(Comm& comm) {
  comm.release_what_streams_have_passed();
  check(comm.call([&] { return wpl_port_status(comm.handle(), WPL_PORT_CLEAR); }));
}

void synchronize_port(Comm& comm) {
  comm.call_aside(
      [&] { return wpl_port_status(comm.handle(), WPL_PORT_CLEAR | WPL_PORT_SYNCHRONIZE); });
  comm.release_what_streams_have_passed();
}

}  // namespace

void bind_port(CommClass& comm) {
  comm.def("open_port", open_port,
           "Prepares for operations with `stream`, on this thread's GPU. The first of them does so "
           "otherwise. Call it before capturing a graph.")
      .def("check_port", check_port,
           "Raises the first failure of an operation on a stream, once. It does not wait.")
      .def("synchronize_port", synchronize_port,
           "Waits for all the GPU's work, and then does as check_port().");
}

}  // namespace binding
