// Send and receive. All have one tag, so those of a pair of ranks match in the order of the calls.
#include "elements.hpp"
#include "group.hpp"

namespace warpline::nccl {
namespace {

ncclResult_t call_message(const char* call, wpl_verb verb, const void* data, std::size_t count,
                          ncclDataType_t type, int peer, ncclComm_t comm,
                          wpl_stream stream) noexcept {
  return guarded_in_group(call, [&] {
    Handle& handle = Handle::of(comm);
    const Handle::Pin pinned = handle.pin();
    pinned->check_running();
    if (peer < 0 || peer >= pinned->size()) [[unlikely]] {
      fail(ncclInvalidArgument, "the peer is ", peer, ", in a comm of ", pinned->size(), " ranks");
    }
    if (data == nullptr && count != 0) [[unlikely]] {
      fail(ncclInvalidArgument, "the buffer is NULL");
    }
    wpl_operation message{};
    message.struct_bytes = sizeof message;
    message.verb = verb;
    message.peer = peer;
    message.data = const_cast<void*>(data);
    message.bytes = bytes_of(count, element_of(type));
    message.max_sms = pinned->max_sms();
    Batch& batch = Group::batch();
    batch.add(handle, message, stream);
    if (!Group::is_open()) {
      batch.launch();
    }
  });
}

}  // namespace
}  // namespace warpline::nccl

using namespace warpline::nccl;

ncclResult_t ncclSend(const void* data, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, wpl_stream stream) {
  return call_message(__func__, WPL_VERB_SEND, data, count, type, peer, comm, stream);
}

ncclResult_t ncclRecv(void* data, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      wpl_stream stream) {
  return call_message(__func__, WPL_VERB_RECV, data, count, type, peer, comm, stream);
}
