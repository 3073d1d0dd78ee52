// The entry points of the features that the library lacks. Each fails, and says which that is.
#include "error.hpp"
#include "group.hpp"

namespace warpline::nccl {
namespace {

constexpr const char* kGrowing = "growing a comm; make a new one with ncclCommInitRank";
constexpr const char* kSuspending = "suspending a comm; destroy it to free its memory";
constexpr const char* kOneSided = "NCCL's one-sided operations";
constexpr const char* kDeviceApi = "NCCL's device API";

ncclResult_t refuse_call(const char* call, const char* feature) noexcept {
  return guarded_in_group(call, [&] { throw_unsupported(feature); });
}

}  // namespace
}  // namespace warpline::nccl

using namespace warpline::nccl;

// It ends the group all the same, as its caller expects.
ncclResult_t ncclGroupSimulateEnd(void* /*info*/) {
  const ncclResult_t result = refuse_call(__func__, "simulating a group");
  Group::end_without_launch();
  return result;
}

ncclResult_t ncclCommGetUniqueId(ncclComm_t /*comm*/, ncclUniqueId* /*id*/) {
  return refuse_call(__func__, kGrowing);
}

ncclResult_t ncclCommGrow(ncclComm_t /*comm*/, int /*ranks*/, const ncclUniqueId* /*id*/,
                          int /*rank*/, ncclComm_t* /*grown*/, ncclConfig_t* /*config*/) {
  return refuse_call(__func__, kGrowing);
}

ncclResult_t ncclCommSuspend(ncclComm_t /*comm*/, int /*flags*/) {
  return refuse_call(__func__, kSuspending);
}

ncclResult_t ncclCommResume(ncclComm_t /*comm*/) { return refuse_call(__func__, kSuspending); }

ncclResult_t ncclCommMemStats(ncclComm_t /*comm*/, int /*statistic*/, std::uint64_t* /*value*/) {
  return refuse_call(__func__, "statistics of a comm's memory");
}

ncclResult_t ncclPutSignal(const void* /*data*/, std::size_t /*count*/, ncclDataType_t /*type*/,
                           int /*peer*/, ncclWindow_t /*window*/, std::size_t /*offset*/,
                           int /*signal*/, int /*context*/, unsigned /*flags*/, ncclComm_t /*comm*/,
                           wpl_stream /*stream*/) {
  return refuse_call(__func__, kOneSided);
}

ncclResult_t ncclSignal(int /*peer*/, int /*signal*/, int /*context*/, unsigned /*flags*/,
                        ncclComm_t /*comm*/, wpl_stream /*stream*/) {
  return refuse_call(__func__, kOneSided);
}

ncclResult_t ncclWaitSignal(int /*count*/, void* /*signals*/, ncclComm_t /*comm*/,
                            wpl_stream /*stream*/) {
  return refuse_call(__func__, kOneSided);
}

ncclResult_t ncclDevCommCreate(ncclComm_t /*comm*/, const void* /*requirements*/,
                               void* /*device_comm*/) {
  return refuse_call(__func__, kDeviceApi);
}

ncclResult_t ncclDevCommDestroy(ncclComm_t /*comm*/, const void* /*device_comm*/) {
  return refuse_call(__func__, kDeviceApi);
}

ncclResult_t ncclGetLsaDevicePointer(ncclWindow_t /*window*/, std::size_t /*offset*/, int /*rank*/,
                                     void** /*data*/) {
  return refuse_call(__func__, kDeviceApi);
}

ncclResult_t ncclGetLsaMultimemDevicePointer(ncclWindow_t /*window*/, std::size_t /*offset*/,
                                             void** /*data*/) {
  return refuse_call(__func__, kDeviceApi);
}

ncclResult_t ncclGetPeerDevicePointer(ncclWindow_t /*window*/, std::size_t /*offset*/, int /*peer*/,
                                      void** /*data*/) {
  return refuse_call(__func__, kDeviceApi);
}

ncclResult_t ncclGetMultimemDeviceLeInfo(ncclWindow_t /*window*/, std::size_t /*offset*/,
                                         void* /*id*/, std::size_t* /*its_offset*/) {
  return refuse_call(__func__, kDeviceApi);
}

ncclResult_t ncclGetPeerDeviceLeInfo(ncclWindow_t /*window*/, std::size_t /*offset*/, int /*peer*/,
                                     void* /*id*/, std::size_t* /*its_offset*/) {
  return refuse_call(__func__, kDeviceApi);
}
