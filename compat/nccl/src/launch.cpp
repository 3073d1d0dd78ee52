#include "launch.hpp"

#include <algorithm>

namespace warpline::nccl {
namespace {

const wpl_collective& with_factor(CollectiveCall& call) noexcept {
  if (call.description.op == WPL_REDUCTION_PREMULTIPLIED_SUM) {
    call.description.factor = call.factor.address();
  }
  return call.description;
}

wpl_operation copy_of(const Comm& comm, void* to, const void* from, std::size_t bytes) noexcept {
  wpl_operation copy{};
  copy.struct_bytes = sizeof copy;
  copy.verb = WPL_VERB_COPY;
  copy.data = to;
  copy.source = from;
  copy.bytes = bytes;
  copy.max_sms = comm.max_sms();
  return copy;
}

bool is_with(const wpl_operation& operation, int rank) noexcept {
  return operation.verb != WPL_VERB_COPY && operation.peer == rank;
}

wpl_batch_entry entry_in_order(const Comm& comm, const wpl_operation& operation,
                               wpl_stream stream) noexcept {
  return {sizeof(wpl_batch_entry), comm.get(), stream, &operation, nullptr, WPL_ENTRY_IN_ORDER};
}

/// A lone rank's collective is a copy unless it multiplies, and as a copy it needs no proxy. A copy
/// that is refused holds no stream, and so leaves the comm as it was.
void launch_as_copy(Comm& comm, const CollectiveCall& call) {
  const wpl_collective& collective = call.description;
  wpl_operation copy = copy_of(comm, collective.output, collective.input, call.part_bytes);
  copy.max_sms = collective.max_sms;
  const wpl_batch_entry entry = entry_in_order(comm, copy, call.stream);
  if (const wpl_status status = wpl_enqueue_batch(&entry, 1); status != WPL_OK) {
    const Error refusal = error_of(status);
    throw comm.poll().value_or(refusal);
  }
}

}  // namespace

// A collective that Warpline refuses still fails in its place, and so does it on the other ranks.
void launch(Comm& comm, CollectiveCall& call) {
  const wpl_collective& collective = with_factor(call);
  if (comm.size() == 1 && collective.factor == nullptr) [[unlikely]] {
    return launch_as_copy(comm, call);
  }
  if (const wpl_status status = wpl_collective_enqueue(comm.get(), &collective, call.stream);
      status != WPL_OK) [[unlikely]] {
    static_cast<void>(comm.note_refusal(error_of(status)));
    comm.check_running();  // This throws, since the comm has now failed or stopped.
  }
}

void Batch::launch() {
  const std::unique_ptr<Batch, void (*)(Batch*)> clearer(this, [](Batch* self) { self->clear(); });
  if (collectives_.size() == 1 && messages_.empty()) {
    return nccl::launch(pinned(*collectives_.front().handle), collectives_.front().call);
  }
  for (Message& message : messages_) {
    const Comm& comm = pinned(*message.handle);
    if (is_with(message.operation, comm.rank())) {
      pair_with_own(message, comm);
    }
    if (!message.is_absorbed) {
      entries_.push_back(entry_in_order(comm, message.operation, message.stream));
    }
  }
  for (auto& [handle, call] : collectives_) {
    entries_.push_back({sizeof(wpl_batch_entry), pinned(*handle).get(), call.stream, nullptr,
                        &with_factor(call), 0});
  }
  if (!entries_.empty()) {
    enqueue();
  }
}

void Batch::clear() noexcept {
  collectives_.clear();
  messages_.clear();
  pins_.clear();
  entries_.clear();
}

Comm& Batch::pinned(Handle& handle) {
  if (const auto found = std::ranges::find(pins_, &handle, &Handle::Pin::handle);
      found != pins_.end()) {
    return **found;
  }
  Comm& comm = *pins_.emplace_back(handle.pin());
  comm.check_running();
  return comm;
}

// The first of a rank's two messages with itself becomes a copy, which needs no proxy. The second
// becomes an empty copy, which the batch needs only if it names another stream.
void Batch::pair_with_own(Message& first, const Comm& comm) {
  const auto second = std::ranges::find_if(messages_, [&](const Message& each) {
    return each.handle == first.handle && is_with(each.operation, comm.rank()) &&
           each.operation.verb != first.operation.verb;
  });
  if (second == messages_.end()) {
    fail(ncclInvalidUsage, "rank ", comm.rank(),
         "'s sends to itself and its receives from itself must pair up within one group");
  }
  const bool is_send = first.operation.verb == WPL_VERB_SEND;
  const wpl_operation& send = (is_send ? first : *second).operation;
  const wpl_operation& receive = (is_send ? *second : first).operation;
  if (send.bytes != receive.bytes) {
    fail(ncclInvalidUsage, "rank ", comm.rank(), " sends itself ", send.bytes,
         " bytes, and receives ", receive.bytes);
  }
  first.operation = copy_of(comm, receive.data, send.data, send.bytes);
  second->operation = copy_of(comm, nullptr, nullptr, 0);
  second->is_absorbed = second->stream == first.stream;
}

// Only a batch of messages with a bad argument is sure to have left its comms as they were.
void Batch::enqueue() {
  const wpl_status status = wpl_enqueue_batch(entries_.data(), entries_.size());
  if (status == WPL_OK) [[likely]] {
    return;
  }
  const Error refusal = error_of(status);
  const bool is_harmless = status == WPL_ERR_INVALID && collectives_.empty();
  std::optional<Error> earlier;
  for (const Handle::Pin& comm : pins_) {
    const std::optional<Error> failure = is_harmless ? comm->poll() : comm->note_refusal(refusal);
    earlier = earlier ? earlier : failure;
  }
  throw earlier.value_or(refusal);
}

}  // namespace warpline::nccl
