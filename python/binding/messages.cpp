// Sends, receives and probes.
#include <nanobind/stl/optional.h>

#include "module.hpp"
#include "request.hpp"
#include "stream_operation.hpp"

namespace binding {
namespace {

/// Null when there is nothing to say, which is the library's fastest case.
const wpl_op_options* options_for(const Operation& operation, wpl_op_options& space) {
  if (operation.queue == nullptr) [[likely]] {
    return nullptr;
  }
  space = {.struct_bytes = sizeof space, .queue = operation.queue, .cookie = operation.cookie};
  return &space;
}

void start_send(Comm& comm, Operation& operation, nb::handle buf, int dest, std::uint64_t tag) {
  Buffer& buffer = operation.input;
  buffer.acquire(buf, "buf", Access::kRead);
  operation.kind = dest == comm.rank() ? Operation::Kind::kSendToSelf : Operation::Kind::kSend;
  operation.result.tag = tag;
  operation.result.bytes = buffer.bytes();
  wpl_op_options options;
  const auto start = [&] {
    return wpl_isend(comm.handle(), buffer.data(), buffer.bytes(), dest, tag,
                     options_for(operation, options), &operation.handle);
  };
  check(comm.call(start, buffer.is_quick()));
}

void start_receive(Comm& comm, Operation& operation, nb::handle buf, int source,
                   std::uint64_t tag) {
  Buffer& buffer = operation.output;
  buffer.acquire(buf, "buf", Access::kWrite);
  operation.kind = Operation::Kind::kReceive;
  if (buffer.bytes() != 0) {
    operation.pattern.emplace(buffer.data(), source, tag);
    // In `request = comm.irecv(...)`, the last try is dropped only after this one has started.
    if (const auto tried = comm.tried_receives().find(*operation.pattern);
        tried != comm.tried_receives().end() && !tried->second->is_waited_for()) [[unlikely]] {
      const nb::object kept_alive = nb::find(tried->second);
      tried->second->give_up();
    }
  }
  wpl_op_options options;
  const auto start = [&] {
    return wpl_irecv(comm.handle(), buffer.data(), buffer.bytes(), source, tag,
                     options_for(operation, options), &operation.handle);
  };
  check(comm.call(start, buffer.is_quick()));
}

void enqueue_message(Comm& comm, wpl_verb verb, nb::handle buf, nb::handle peer, nb::handle tag,
                     nb::handle max_sms, nb::handle timeout, nb::handle given) {
  StreamOperation operation;
  operation.described.max_sms = to_max_sms(max_sms);
  operation.described.timeout_us = to_timeout_us(timeout);
  const StreamCall stream = comm.begin_on(given, handle_of_stream(given));
  describe_message(operation, verb, buf, peer, tag, stream);
  enqueue(comm, std::move(operation), stream);
}

void send(Comm& comm, const BufferArg& buf, const IntArg& dest, const IntArg& tag,
          const IntArg& max_sms, const SecondsArg& timeout, const StreamArg& stream) {
  if (!stream.is_none()) [[unlikely]] {
    return enqueue_message(comm, WPL_VERB_SEND, buf, dest, tag, max_sms, timeout, stream);
  }
  const int peer = to_int(dest, "dest");
  const std::uint64_t own_tag = to_tag(tag, false);
  const std::int64_t timeout_us = to_timeout_us(timeout);
  refuse_without_stream("max_sms", max_sms);
  Operation operation;
  start_send(comm, operation, buf, peer, own_tag);
  comm.finish(operation, timeout_us);
}

std::optional<Status> recv(Comm& comm, const BufferArg& buf, const IntArg& source,
                           const IntArg& tag, const IntArg& max_sms, const SecondsArg& timeout,
                           const StreamArg& stream) {
  if (!stream.is_none()) [[unlikely]] {
    enqueue_message(comm, WPL_VERB_RECV, buf, source, tag, max_sms, timeout, stream);
    return std::nullopt;
  }
  const int peer = to_int(source, "source");
  const std::uint64_t own_tag = to_tag(tag, true);
  const std::int64_t timeout_us = to_timeout_us(timeout);
  refuse_without_stream("max_sms", max_sms);
  Operation operation;
  start_receive(comm, operation, buf, peer, own_tag);
  comm.finish(operation, timeout_us);
  return Status{operation.result};
}

Request isend(Comm& comm, const BufferArg& buf, const IntArg& dest, const IntArg& tag) {
  std::unique_ptr<Operation> operation = comm.make_operation();
  start_send(comm, *operation, buf, to_int(dest, "dest"), to_tag(tag, false));
  return {comm, std::move(operation), comm.rank()};
}

Request irecv(Comm& comm, const BufferArg& buf, const IntArg& source, const IntArg& tag) {
  std::unique_ptr<Operation> operation = comm.make_operation();
  start_receive(comm, *operation, buf, to_int(source, "source"), to_tag(tag, true));
  return {comm, std::move(operation)};
}

Status probe(Comm& comm, const IntArg& source, const IntArg& tag, const SecondsArg& timeout) {
  const int peer = to_int(source, "source");
  const std::uint64_t own_tag = to_tag(tag, true);
  Status status{};
  comm.wait(comm.deadline(to_timeout_us(timeout)), [&](std::int64_t slice_us) {
    return wpl_probe(comm.handle(), peer, own_tag, slice_us, &status.completion);
  });
  return status;
}

std::optional<Status> try_probe(Comm& comm, const IntArg& source, const IntArg& tag) {
  const int peer = to_int(source, "source");
  const std::uint64_t own_tag = to_tag(tag, true);
  Status status{};
  const wpl_status found = comm.call(
      [&] { return wpl_probe(comm.handle(), peer, own_tag, WPL_NO_WAIT, &status.completion); });
  check(found);
  return found == WPL_OK ? std::optional(status) : std::nullopt;
}

}  // namespace

void describe_message(StreamOperation& operation, wpl_verb verb, nb::handle buf, nb::handle peer,
                      nb::handle tag, const Stream& stream) {
  const bool sends = verb == WPL_VERB_SEND;
  wpl_operation& described = operation.described;
  described.verb = verb;
  described.peer = to_int(peer, sends ? "dest" : "source");
  described.tag = to_tag(tag, !sends);
  const Buffer& buffer =
      operation.acquire(buf, "buf", sends ? Access::kRead : Access::kWrite, stream);
  described.data = buffer.data();
  described.bytes = buffer.bytes();
}

void bind_messages(CommClass& comm) {
  comm.def("send", send, "buf"_a, "dest"_a, "tag"_a = 0, nb::kw_only(), max_sms_arg(),
           timeout_arg(), stream_arg(),
           "Sends the bytes of `buf` to rank `dest`, and returns once `buf` may be reused. A long "
           "message waits for its receive.\n\n"
           "With `stream`, the send runs in that CUDA stream's order, and the call returns at "
           "once. `max_sms` then bounds the SMs that it takes.")
      .def("recv", recv, "buf"_a, "source"_a, "tag"_a = 0, nb::kw_only(), max_sms_arg(),
           timeout_arg(), stream_arg(),
           "Receives the earliest matching message into `buf`, and returns its status. `source` "
           "may be ANY_SOURCE, and `tag` ANY_TAG. A longer message fills `buf` and raises "
           "TruncatedError.\n\n"
           "With `stream`, the receive runs in that CUDA stream's order, and the call returns "
           "None at once.")
      .def("isend", isend, "buf"_a, "dest"_a, "tag"_a = 0,
           "Starts a send. Do not change `buf` until the request has ended.")
      .def("irecv", irecv, "buf"_a, "source"_a, "tag"_a = 0,
           "Starts a receive. Do not use `buf` until the request has ended.")
      .def("probe", probe, "source"_a, "tag"_a = 0, nb::kw_only(), timeout_arg(),
           "Waits for a matching message and describes it, without receiving it.")
      .def("try_probe", try_probe, "source"_a, "tag"_a = 0,
           "As probe(), but returns None at once if there is no such message.");
}

}  // namespace binding
