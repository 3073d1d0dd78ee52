// Prints NCCL's constants and the layout of its config, as NVIDIA's header has them or as ours
// does.
#include <cstddef>
#include <cstdio>

#ifdef NVIDIAS_HEADER
#include <nccl.h>
constexpr ncclConfig_t kConfig = NCCL_CONFIG_INITIALIZER;
constexpr long long kOthers[] = {kConfig.magic, offsetof(ncclConfig_t, magic),
                                 NCCL_CONFIG_UNDEF_INT, NCCL_SPLIT_NOCOLOR, NCCL_SHRINK_ABORT};
#else
#include "abi.hpp"
using namespace warpline::nccl;
constexpr long long kOthers[] = {StructHeader::kMagic, offsetof(StructHeader, magic), kUndefined,
                                 kNoColor, kShrinkAbort};
#endif

int main() {
  const auto print = [](auto... values) {
    (std::printf("%lld\n", static_cast<long long>(values)), ...);
  };
  print(ncclSuccess, ncclUnhandledCudaError, ncclSystemError, ncclInternalError,
        ncclInvalidArgument, ncclInvalidUsage, ncclRemoteError, ncclInProgress);
  print(ncclInt8, ncclUint8, ncclInt32, ncclUint32, ncclInt64, ncclUint64, ncclFloat16, ncclFloat32,
        ncclFloat64, ncclBfloat16, ncclFloat8e4m3, ncclFloat8e5m2);
  print(ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg, ncclNumOps);
  print(ncclScalarDevice, ncclScalarHostImmediate, sizeof(ncclUniqueId), sizeof(ncclRedOp_t));
  print(offsetof(ncclConfig_t, blocking), offsetof(ncclConfig_t, minCTAs),
        offsetof(ncclConfig_t, maxCTAs), offsetof(ncclConfig_t, netName),
        offsetof(ncclConfig_t, trafficClass), offsetof(ncclConfig_t, commName));
  for (const long long value : kOthers) {
    print(value);
  }
}
