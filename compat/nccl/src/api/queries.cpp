// The entry points that ask about a comm.
#include "handle.hpp"

using namespace warpline::nccl;

// The failure also becomes the last error, which PyTorch reads next.
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* result) {
  return guarded(__func__, [&] {
    ncclResult_t& answer = required(result, "the result's pointer");
    const std::optional<Error> error = Handle::of(comm).async_error();
    answer = error ? error->result() : ncclSuccess;
    if (error && answer != ncclInProgress) {
      set_last_error("ncclCommGetAsyncError", *error);
    }
  });
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* count) {
  return guarded(__func__,
                 [&] { required(count, "the count's pointer") = Handle::of(comm).pin()->size(); });
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device) {
  return guarded(__func__,
                 [&] { required(device, "the device's pointer") = Handle::of(comm).pin()->gpu(); });
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  return guarded(__func__,
                 [&] { required(rank, "the rank's pointer") = Handle::of(comm).pin()->rank(); });
}

ncclResult_t ncclCommQueryProperties(ncclComm_t comm, ncclCommProperties_t* properties) {
  return guarded(__func__, [&] {
    ncclCommProperties_t known =
        read_by_size(required(properties, "the properties"), "NCCL_COMM_PROPERTIES_INITIALIZER");
    const Handle::Pin pinned = Handle::of(comm).pin();
    known.rank = pinned->rank();
    known.nRanks = pinned->size();
    known.cudaDev = pinned->gpu();
    known.nvmlDev = -1;  // The library does not load NVML.
    std::memset(static_cast<void*>(properties), 0, known.header.size);
    std::memcpy(properties, &known, std::min(known.header.size, sizeof known));
  });
}
