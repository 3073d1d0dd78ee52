#include "launch.hpp"

#include <algorithm>

#include "gpu.hpp"

namespace warpline::nccl {
namespace {

const wpl_collective& with_factor(CollectiveCall& call) noexcept {
  if (call.description.op == WPL_REDUCTION_PREMULTIPLIED_SUM) {
    call.description.factor = call.factor.address();
  }
  return call.description;
}

void copy_on(int gpu, void* to, const void* from, std::size_t bytes, wpl_stream stream) {
  if (to != from && bytes != 0) {
    const GpuScope scope(gpu);
    enqueue_copy(to, from, bytes, stream);
  }
}

}  // namespace

// A collective that Warpline refuses still fails in its place, and so does it on the other ranks.
void launch(Comm& comm, CollectiveCall& call) {
  const wpl_collective& collective = with_factor(call);
  if (comm.size() == 1 && collective.factor == nullptr) [[unlikely]] {
    copy_on(comm.gpu(), collective.output, collective.input, call.part_bytes, call.stream);
    return;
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
    if (message.operation.peer == comm.rank() && !message.is_paired) [[unlikely]] {
      pair_with_own(message, comm);
    }
    if (!message.is_copied) {
      entries_.push_back({sizeof(wpl_batch_entry), comm.get(), message.stream, &message.operation,
                          nullptr, WPL_ENTRY_IN_ORDER});
    }
  }
  for (auto& [handle, call] : collectives_) {
    entries_.push_back({sizeof(wpl_batch_entry), pinned(*handle).get(), call.stream, nullptr,
                        &with_factor(call), 0});
  }
  if (!entries_.empty()) {
    enqueue();
  }
  for (const Copy& copy : copies_) {  // They come last, so that no peer waits for them.
    copy_on(copy.gpu, copy.to, copy.from, copy.bytes, copy.stream);
  }
}

void Batch::clear() noexcept {
  collectives_.clear();
  messages_.clear();
  pins_.clear();
  copies_.clear();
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

// A copy is far quicker than a message through the proxy. But it would not wait for the comm's
// other streams, as every call of a group must.
void Batch::pair_with_own(Message& first, const Comm& comm) {
  const auto second = std::ranges::find_if(messages_, [&](const Message& each) {
    return each.handle == first.handle && each.operation.peer == comm.rank() &&
           each.operation.verb != first.operation.verb && !each.is_paired;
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
  first.is_paired = true;
  second->is_paired = true;
  if (has_one_stream(*first.handle, first.stream)) {
    first.is_copied = true;
    second->is_copied = true;
    copies_.push_back({comm.gpu(), receive.data, send.data, send.bytes, first.stream});
  }
}

bool Batch::has_one_stream(const Handle& handle, wpl_stream stream) const {
  const auto is_elsewhere = [&](const Handle* its_handle, wpl_stream its_stream) {
    return its_handle == &handle && its_stream != stream;
  };
  return std::ranges::none_of(
             messages_, [&](const auto& each) { return is_elsewhere(each.handle, each.stream); }) &&
         std::ranges::none_of(collectives_, [&](const auto& each) {
           return is_elsewhere(each.handle, each.call.stream);
         });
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
