// Waiting for a word that a peer changes.
#include <nanobind/stl/optional.h>

#include "module.hpp"
#include "stream_operation.hpp"

namespace binding {
namespace {

std::uint64_t* word_in(const Buffer& buffer, std::uint64_t offset) {
  if (offset > buffer.bytes() || buffer.bytes() - offset < sizeof(std::uint64_t)) {
    refuse("`buf` has " + std::to_string(buffer.bytes()) + " bytes, so no word is at offset " +
           std::to_string(offset));
  }
  return reinterpret_cast<std::uint64_t*>(static_cast<char*>(buffer.data()) + offset);
}

std::optional<std::uint64_t> wait_word(Comm& comm, const BufferArg& buf, const IntArg& value,
                                       const IntArg& offset, const TextArg& comparison,
                                       const IntArg& source, const SecondsArg& timeout,
                                       const StreamArg& stream) {
  StreamOperation operation;
  const wpl_operation& wait = operation.described;
  operation.described.timeout_us = to_timeout_us(timeout);
  const Stream on = comm.to_stream(stream);
  describe_wait(operation, buf, value, offset, comparison, source, on);
  if (on) {
    enqueue(comm, std::move(operation), *on);
    return std::nullopt;
  }
  const auto* const word = static_cast<const std::uint64_t*>(wait.data);
  std::uint64_t seen = 0;
  comm.wait(comm.deadline(wait.timeout_us), [&](std::int64_t slice_us) {
    return wpl_wait_word(comm.handle(), word, wait.value, wait.peer, wait.comparison, slice_us,
                         &seen);
  });
  return seen;
}

}  // namespace

void describe_wait(StreamOperation& operation, nb::handle buf, nb::handle value, nb::handle offset,
                   nb::handle comparison, nb::handle source, const Stream& stream) {
  wpl_operation& described = operation.described;
  described.verb = WPL_VERB_WAIT_WORD;
  described.peer = to_int(source, "source");
  described.comparison = to_choice(comparison, "comparison", {">=", "==", "!="});
  described.value = to_unsigned(value, "value");
  const Buffer& buffer = operation.acquire(buf, "buf", Access::kWrite, stream);
  described.data = word_in(buffer, to_unsigned(offset, "offset"));
}

void bind_words(CommClass& comm) {
  comm.def("wait_word", wait_word, "buf"_a, "value"_a, nb::kw_only(), "offset"_a = 0,
           "comparison"_a = ">=", "source"_a = WPL_ANY_SOURCE, timeout_arg(), stream_arg(),
           "Waits until the unsigned 64-bit word at byte `offset` of `buf` is '>=', '==' or '!=' "
           "`value`, and returns the word. It fails if `source`, the rank that is to change the "
           "word, is lost first.\n\n"
           "With `stream`, that stream waits instead, and the call returns None at once.");
}

}  // namespace binding
