// NCCL's binary interface, as far as the library reads or writes it. Programs are compiled against
// NVIDIA's nccl.h, so this header is not installed, and building needs no NCCL.
#pragma once

#include <warpline/warpline.h>

#include <climits>
#include <cstddef>
#include <cstdint>

// NOLINTBEGIN(readability-identifier-naming): these are NCCL's names.

struct ncclComm;
struct ncclWindow_vidmem;
using ncclComm_t = ncclComm*;
using ncclWindow_t = ncclWindow_vidmem*;

enum ncclResult_t : int {
  ncclSuccess,
  ncclUnhandledCudaError,
  ncclSystemError,
  ncclInternalError,
  ncclInvalidArgument,
  ncclInvalidUsage,
  ncclRemoteError,
  ncclInProgress,
};

enum ncclDataType_t : int {
  ncclInt8,
  ncclUint8,
  ncclInt32,
  ncclUint32,
  ncclInt64,
  ncclUint64,
  ncclFloat16,
  ncclFloat32,
  ncclFloat64,
  ncclBfloat16,
  ncclFloat8e4m3,
  ncclFloat8e5m2,
  ncclNumTypes,
};

/// The operators that a program creates are numbered from ncclNumOps up.
enum ncclRedOp_t : int { ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg, ncclNumOps };

enum ncclScalarResidence_t : int { ncclScalarDevice, ncclScalarHostImmediate };

struct ncclUniqueId {
  char internal[128];
};

namespace warpline::nccl {

/// The release whose features the library has. A client that checks asks for nothing newer.
inline constexpr int kVersionCode = 22809;

inline constexpr int kUndefined = INT_MIN;  ///< An integer of a config has not been set.
inline constexpr int kNoColor = -1;
inline constexpr int kShrinkAbort = 1;

/// Each of NCCL's structs begins so, and grows at its end from one release to the next.
struct StructHeader {
  static constexpr unsigned kMagic = 0xcafebeef;

  std::size_t size = 0;
  unsigned magic = kMagic;
  unsigned version = kVersionCode;
};

}  // namespace warpline::nccl

struct ncclConfig_t {
  warpline::nccl::StructHeader header{sizeof(ncclConfig_t)};
  int blocking = warpline::nccl::kUndefined;
  int cgaClusterSize = warpline::nccl::kUndefined;
  int minCTAs = warpline::nccl::kUndefined;
  int maxCTAs = warpline::nccl::kUndefined;
  const char* netName = nullptr;
  int splitShare = warpline::nccl::kUndefined;
  int trafficClass = warpline::nccl::kUndefined;
  const char* commName = nullptr;
};

struct ncclCollConfig_t {
  warpline::nccl::StructHeader header{sizeof(ncclCollConfig_t)};
  void* ext = nullptr;
  int minCTAs = warpline::nccl::kUndefined;
  int maxCTAs = warpline::nccl::kUndefined;
  int nvlsCTAs = warpline::nccl::kUndefined;
  int cgaClusterSize = warpline::nccl::kUndefined;
  const char* algSelection = nullptr;
  int forceAlgSelection = 1;
  int CTAPolicy = warpline::nccl::kUndefined;
  std::uint64_t userProfilerTag = 0;
  void* launchCompletionEvent = nullptr;
};

struct ncclEncryptionConfig_t {
  warpline::nccl::StructHeader header{sizeof(ncclEncryptionConfig_t)};
  int mode = 0;  ///< 0 is plain text.
};

/// The members after these say what the device API supports, and zero means nothing.
struct ncclCommProperties_t {
  warpline::nccl::StructHeader header{sizeof(ncclCommProperties_t)};
  int rank = 0;
  int nRanks = 0;
  int cudaDev = 0;
  int nvmlDev = 0;
};

// The parameters of refused functions are opaque here, since none of them is read.
#pragma GCC visibility push(default)
extern "C" {

ncclResult_t ncclGetVersion(int* version);
const char* ncclGetErrorString(ncclResult_t result);
const char* ncclGetLastError(ncclComm_t comm);
void ncclResetDebugInit();
ncclResult_t ncclSetEncryption(const ncclEncryptionConfig_t* config);
ncclResult_t ncclGroupStart();
ncclResult_t ncclGroupEnd();

ncclResult_t ncclGetUniqueId(ncclUniqueId* id);
ncclResult_t ncclCommInitRank(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank);
ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config);
ncclResult_t ncclCommInitRankScalable(ncclComm_t* comm, int ranks, int rank, int id_count,
                                      ncclUniqueId* ids, ncclConfig_t* config);
ncclResult_t ncclCommInitAll(ncclComm_t* comms, int count, const int* devices);
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* part,
                           ncclConfig_t* config);
ncclResult_t ncclCommShrink(ncclComm_t comm, int* excluded, int excluded_count, ncclComm_t* part,
                            ncclConfig_t* config, int flags);

ncclResult_t ncclCommFinalize(ncclComm_t comm);
ncclResult_t ncclCommDestroy(ncclComm_t comm);
ncclResult_t ncclCommAbort(ncclComm_t comm);
ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags);

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* result);
ncclResult_t ncclCommCount(ncclComm_t comm, int* count);
ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device);
ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank);
ncclResult_t ncclCommQueryProperties(ncclComm_t comm, ncclCommProperties_t* properties);

ncclResult_t ncclMemAlloc(void** data, std::size_t bytes);
ncclResult_t ncclMemFree(void* data);
ncclResult_t ncclCommRegister(ncclComm_t comm, void* data, std::size_t bytes, void** handle);
ncclResult_t ncclCommDeregister(ncclComm_t comm, void* handle);
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* data, std::size_t bytes,
                                    ncclWindow_t* window, int flags);
ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window);
ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t window, void** data);

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm);
ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm);

ncclResult_t ncclSend(const void* data, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, wpl_stream stream);
ncclResult_t ncclRecv(void* data, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      wpl_stream stream);

ncclResult_t ncclBcast(void* data, std::size_t count, ncclDataType_t type, int root,
                       ncclComm_t comm, wpl_stream stream);
ncclResult_t ncclBroadcast(const void* input, void* output, std::size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, wpl_stream stream);
ncclResult_t ncclReduce(const void* input, void* output, std::size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, wpl_stream stream);
ncclResult_t ncclAllReduce(const void* input, void* output, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, wpl_stream stream);
ncclResult_t ncclReduceScatter(const void* input, void* output, std::size_t count,
                               ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                               wpl_stream stream);
ncclResult_t ncclGather(const void* input, void* output, std::size_t count, ncclDataType_t type,
                        int root, ncclComm_t comm, wpl_stream stream);
ncclResult_t ncclAllGather(const void* input, void* output, std::size_t count, ncclDataType_t type,
                           ncclComm_t comm, wpl_stream stream);
ncclResult_t ncclScatter(const void* input, void* output, std::size_t count, ncclDataType_t type,
                         int root, ncclComm_t comm, wpl_stream stream);
ncclResult_t ncclAlltoAll(const void* input, void* output, std::size_t count, ncclDataType_t type,
                          ncclComm_t comm, wpl_stream stream);

ncclResult_t ncclBroadcastConfig(const void* input, void* output, std::size_t count,
                                 ncclDataType_t type, int root, ncclComm_t comm, wpl_stream stream,
                                 const ncclCollConfig_t* config);
ncclResult_t ncclReduceConfig(const void* input, void* output, std::size_t count,
                              ncclDataType_t type, ncclRedOp_t op, int root, ncclComm_t comm,
                              wpl_stream stream, const ncclCollConfig_t* config);
ncclResult_t ncclAllReduceConfig(const void* input, void* output, std::size_t count,
                                 ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                                 wpl_stream stream, const ncclCollConfig_t* config);
ncclResult_t ncclReduceScatterConfig(const void* input, void* output, std::size_t count,
                                     ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                                     wpl_stream stream, const ncclCollConfig_t* config);
ncclResult_t ncclGatherConfig(const void* input, void* output, std::size_t count,
                              ncclDataType_t type, int root, ncclComm_t comm, wpl_stream stream,
                              const ncclCollConfig_t* config);
ncclResult_t ncclAllGatherConfig(const void* input, void* output, std::size_t count,
                                 ncclDataType_t type, ncclComm_t comm, wpl_stream stream,
                                 const ncclCollConfig_t* config);
ncclResult_t ncclScatterConfig(const void* input, void* output, std::size_t count,
                               ncclDataType_t type, int root, ncclComm_t comm, wpl_stream stream,
                               const ncclCollConfig_t* config);
ncclResult_t ncclAlltoAllConfig(const void* input, void* output, std::size_t count,
                                ncclDataType_t type, ncclComm_t comm, wpl_stream stream,
                                const ncclCollConfig_t* config);

ncclResult_t ncclGroupSimulateEnd(void* info);
ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId* id);
ncclResult_t ncclCommGrow(ncclComm_t comm, int ranks, const ncclUniqueId* id, int rank,
                          ncclComm_t* grown, ncclConfig_t* config);
ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags);
ncclResult_t ncclCommResume(ncclComm_t comm);
ncclResult_t ncclCommMemStats(ncclComm_t comm, int statistic, std::uint64_t* value);
ncclResult_t ncclPutSignal(const void* data, std::size_t count, ncclDataType_t type, int peer,
                           ncclWindow_t window, std::size_t offset, int signal, int context,
                           unsigned flags, ncclComm_t comm, wpl_stream stream);
ncclResult_t ncclSignal(int peer, int signal, int context, unsigned flags, ncclComm_t comm,
                        wpl_stream stream);
ncclResult_t ncclWaitSignal(int count, void* signals, ncclComm_t comm, wpl_stream stream);
ncclResult_t ncclDevCommCreate(ncclComm_t comm, const void* requirements, void* device_comm);
ncclResult_t ncclDevCommDestroy(ncclComm_t comm, const void* device_comm);
ncclResult_t ncclGetLsaDevicePointer(ncclWindow_t window, std::size_t offset, int rank,
                                     void** data);
ncclResult_t ncclGetLsaMultimemDevicePointer(ncclWindow_t window, std::size_t offset, void** data);
ncclResult_t ncclGetPeerDevicePointer(ncclWindow_t window, std::size_t offset, int peer,
                                      void** data);
ncclResult_t ncclGetMultimemDeviceLeInfo(ncclWindow_t window, std::size_t offset, void* id,
                                         std::size_t* its_offset);
ncclResult_t ncclGetPeerDeviceLeInfo(ncclWindow_t window, std::size_t offset, int peer, void* id,
                                     std::size_t* its_offset);

}  // extern "C"
#pragma GCC visibility pop

// NOLINTEND(readability-identifier-naming)
