#include "stream_operation.hpp"

#include "batch.hpp"

namespace binding {

const Buffer& StreamOperation::acquire(nb::handle object, const char* name, Access access,
                                       const Stream& stream) {
  Buffer& buffer = held->others.emplace_back();
  buffer.acquire(object, name, access, stream);
  if (!stream && buffer.is_on_gpu()) {
    gpu_arrays.push_back(nb::borrow(object));
  }
  return buffer;
}

void StreamOperation::pin_parts(std::list<AnyCommPart::Pin>& pins) const {
  for (AnyCommPart* const part : parts) {
    pins.emplace_back(*part);
  }
}

void enqueue(Comm& comm, StreamOperation operation, const StreamCall& stream) {
  if (const std::shared_ptr<Batch> batch = Batch::of_thread()) {
    return batch->add(comm, std::move(operation), stream);
  }
  {
    std::list<AnyCommPart::Pin> pins;
    operation.pin_parts(pins);
    const wpl_status status =
        comm.call([&] { return wpl_enqueue(comm.handle(), &operation.described, stream.handle); });
    pins.clear();
    comm.check_enqueued(status);
  }
  comm.hold(std::move(operation.held), stream);
}

void refuse_without_stream(const char* name, nb::handle value) {
  if (!value.is_none()) [[unlikely]] {
    refuse(std::string("`") + name + "` is only for a call with `stream`");
  }
}

}  // namespace binding
