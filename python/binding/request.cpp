#include "request.hpp"

#include <nanobind/stl/optional.h>

#include "module.hpp"

namespace binding {

Request::Request(Comm& comm, std::unique_ptr<Operation> operation, std::optional<int> source)
    : comm_(comm),
      comm_object_(nb::find(&comm)),
      operation_(std::move(operation)),
      source_(source),
      has_ended_(operation_->handle == nullptr) {
  if (has_ended_) {
    operation_->release();
  }
}

Request::~Request() {
  if (operation_ != nullptr && !has_ended_) {
    comm_.adopt(std::move(operation_));
  }
}

bool Request::step(std::int64_t slice_us) {
  if (has_ended_) {
    return true;
  }
  comm_.require_open();
  if (is_in_library_) {
    if (slice_us != 0) {
      nap();
    }
    return has_ended_;
  }
  Operation& operation = *operation_;
  const bool cancels = std::exchange(wants_cancelling_, false);
  is_in_library_ = true;
  const wpl_status status = comm_.call([&] {
    if (cancels) {
      wpl_cancel(operation.handle);
    }
    return slice_us == 0 ? wpl_test(&operation.handle, &operation.result)
                         : wpl_wait(&operation.handle, slice_us, &operation.result);
  });
  is_in_library_ = false;
  if (status < 0) {
    error_ = wpl_last_error();
  }
  has_ended_ = operation.handle == nullptr;
  if (has_ended_) {
    operation.release();
  }
  return has_ended_;
}

void Request::wait_until_ended(nb::handle timeout) {
  const Deadline until = comm_.deadline(to_timeout_us(timeout));
  while (!step(until.next_slice_us())) {
    if (until.passed()) {
      until.expire(is_in_library_ ? "wait: timed out after 0 s: another thread is waiting too"
                                  : error_);
    }
    handle_signals();
  }
}

Status Request::outcome() const {
  Status status{operation_->result};
  if (status.completion.status != WPL_OK) {
    fail(status.completion.status, error_);
  }
  status.completion.peer = source_.value_or(status.completion.peer);
  return status;
}

Status Request::wait(const SecondsArg& timeout) {
  wait_until_ended(timeout);
  return outcome();
}

std::optional<Status> Request::test() { return step(0) ? std::optional(outcome()) : std::nullopt; }

bool Request::cancel(const SecondsArg& timeout) {
  static_cast<void>(to_timeout_us(timeout));  // A refused call changes nothing.
  wants_cancelling_ = true;
  wait_until_ended(timeout);
  if (operation_->result.status == WPL_ERR_CANCELLED) {
    return true;
  }
  static_cast<void>(outcome());
  return false;
}

void Request::ask_to_cancel() {
  wants_cancelling_ = true;
  if (comm_.is_open()) {
    step(0);
  }
}

namespace {

nb::object await_request(nb::handle_t<Request> self) {
  return call_package("warpline._awaiting", "finish", self).attr("__await__")();
}

}  // namespace

void bind_requests(nb::module_& module) {
  nb::class_<Request>(module, "Request", nb::is_final(),
                      "An operation in flight, which can also be awaited in asyncio.\n\n"
                      "It keeps its buffers alive. If it is dropped, the operation goes on.")
      .def("wait", &Request::wait, timeout_arg(),
           "Returns the status once the operation has ended, or raises its failure. After "
           "`timeout` seconds it raises TimeoutError, and the operation is still in flight.")
      .def("test", &Request::test,
           "As wait(), but returns None at once if the operation has not ended.")
      .def("cancel", &Request::cancel, timeout_arg(),
           "Asks the operation to end early, and waits for that. Returns False if it was too "
           "late, and the operation has ended as usual.")
      .def("__await__", await_request)
      .def("_ask_to_cancel", &Request::ask_to_cancel)
      .def_prop_ro("_comm", &Request::comm)
      .def_prop_ro("_is_waited_for", &Request::is_waited_for)
      .def_prop_ro("_cookie", &Request::cookie);
}

}  // namespace binding
