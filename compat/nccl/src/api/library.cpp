// The entry points that name no comm: the version, errors, the log and groups.
#include <array>

#include "config.hpp"
#include "context.hpp"
#include "group.hpp"
#include "log.hpp"
#include "variable.hpp"

using namespace warpline::nccl;

ncclResult_t ncclGetVersion(int* version) {
  return guarded(__func__, [&] { required(version, "the version's pointer") = kVersionCode; });
}

const char* ncclGetErrorString(ncclResult_t result) {
  static constexpr std::array kTexts{
      "no error",
      "unhandled cuda error (ncclGetLastError or NCCL_DEBUG=WARN gives the cause)",
      "unhandled system error (ncclGetLastError or NCCL_DEBUG=WARN gives the cause)",
      "internal error (ncclGetLastError or NCCL_DEBUG=WARN gives the cause)",
      "invalid argument (ncclGetLastError or NCCL_DEBUG=WARN says which)",
      "invalid usage (ncclGetLastError or NCCL_DEBUG=WARN gives the cause)",
      "a remote process has ended, or the network has failed",
      "the operation is in progress"};
  return static_cast<unsigned>(result) < kTexts.size() ? kTexts[result] : "unknown result code";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return last_error(); }

// The level of Warpline's own log is a setting of a context, so later comms need new ones.
void ncclResetDebugInit() {
  forget_variable_files();
  reset_log();
  guarded(__func__, Context::forget_shared);
}

ncclResult_t ncclSetEncryption(const ncclEncryptionConfig_t* config) {
  return guarded(__func__, [&] {
    const ncclEncryptionConfig_t& given = required(config, "the config");
    if (read_by_size(given, "NCCL_ENCRYPTION_CONFIG_INITIALIZER").mode != 0) {
      throw_unsupported("encryption");
    }
  });
}

ncclResult_t ncclGroupStart() {
  Group::start();
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() { return guarded(__func__, Group::end); }
