#pragma once

#include <list>
#include <vector>

#include "comm_part.hpp"

namespace binding {

/// An operation for a stream, which is enqueued alone, in a batch or in a group.
struct StreamOperation {
  /// Keeps the memory of an argument, and returns it. The stream, or else the caller, waits for the
  /// GPU work that uses it.
  const Buffer& acquire(nb::handle object, const char* name, Access access, const Stream& stream);

  /// Keeps a window or a channel, and returns its handle.
  template <class Part>
  [[nodiscard]] auto* handle_of(Part& part) {
    parts.push_back(&part);
    held->owner =
        nb::make_tuple(nb::find(&part), held->owner.is_valid() ? held->owner : nb::none());
    return typename Part::Use(part).handle;
  }

  /// Keeps the handles in `described` valid while `pins` lasts. It raises if one has been closed.
  void pin_parts(std::list<AnyCommPart::Pin>& pins) const;

  wpl_operation described{.struct_bytes = sizeof(wpl_operation)};
  std::unique_ptr<Operation> held = std::make_unique<Operation>();
  std::vector<AnyCommPart*> parts;  ///< `held` keeps their objects.
  /// The arrays on a GPU, whose own streams' work each run of a group has to follow.
  std::vector<nb::object> gpu_arrays;
};

/// Enqueues the operation, or adds it to this thread's batch.
void enqueue(Comm& comm, StreamOperation operation, const StreamCall& stream);

/// For a call without `stream`, refuses an argument that only streams take.
void refuse_without_stream(const char* name, nb::handle value);

// Each of these describes a verb in `operation`, and is defined beside the host's form of that
// verb. For a group there is no stream.
class Channel;
struct Signal;
struct Window;
void describe_message(StreamOperation& operation, wpl_verb verb, nb::handle buf, nb::handle peer,
                      nb::handle tag, const Stream& stream);
void describe_transfer(StreamOperation& operation, wpl_verb verb, Window& window, nb::handle buf,
                       int rank, std::uint64_t offset, const Signal* signal, const Stream& stream);
void describe_signal(StreamOperation& operation, Window& window, int rank, const Signal& signal);
void describe_wait(StreamOperation& operation, nb::handle buf, nb::handle value, nb::handle offset,
                   nb::handle comparison, nb::handle source, const Stream& stream);
void describe_firing(StreamOperation& operation, Channel& channel, nb::handle selection,
                     nb::handle completion, const Stream& stream);

}  // namespace binding
