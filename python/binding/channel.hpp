#pragma once

#include "comm_part.hpp"
#include "request.hpp"
#include "stream_operation.hpp"

namespace binding {

/// A channel's buffers, in a capsule.
struct EndMemory {
  std::list<Buffer> buffers;           ///< The first is the end's own.
  std::vector<nb::object> gpu_arrays;  ///< The objects of those that are on a GPU.
};

class Channel : public CommPart<wpl_channel, wpl_channel_destroy> {
 public:
  Channel(Comm& comm, wpl_channel* handle, bool sends, const nb::capsule& memory)
      : CommPart(comm, handle, "channel", memory),
        sends_(sends),
        memory_(static_cast<const EndMemory*>(memory.data())) {}

  std::optional<Status> fire(const BufferArg& selection, const BufferArg& completion,
                             const IntArg& max_sms, const SecondsArg& timeout,
                             const StreamArg& stream);
  Request start();
  nb::object query_path();

  [[nodiscard]] std::vector<nb::object> gpu_arrays();

  /// Makes the stream, or else the caller, wait for the GPU work that uses the buffers.
  void follow_gpu_work(const Stream& stream);

 private:
  void begin(Operation& operation);

  bool sends_;
  const EndMemory* memory_;  ///< Valid only during a Use.
};

}  // namespace binding
